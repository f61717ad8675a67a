"""Builds the CPU image from the Dockerfile with buildah, where there is no Docker engine and no image registry.

The base is made by debootstrap from this host's Debian mirror, and pip in the build gets this host's settings. The base
and all layers stay in `CACHE`, so a change in the source rebuilds only the package.
"""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest

from support.image import ROOT

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "splitfire-image-check"
_STAGES = ("requirements", "package", "cpu")
# With these, Debian has what the Dockerfile uses of the official Python image.
_BASE_PACKAGES = "python3-venv,python-is-python3,ca-certificates,netbase"
_PIP_SETTINGS = ("index-url", "find-links", "cert", "client-cert", "proxy", "trusted-host", "default-timeout")


@dataclass(frozen=True)
class Image:
    root: Path
    config: dict  # the OCI configuration: User, Env, Entrypoint and Cmd


def _output(*command):
    """The command's standard output. Its errors go to the test's own."""
    outcome = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    assert outcome.returncode == 0, f"{command} failed:\n{outcome.stdout[-8000:]}"
    return outcome.stdout.strip()


@cache
def _storage():
    """buildah's storage flags. vfs copies every layer whole, so it is only for hosts that cannot mount an overlay."""
    for driver in ("overlay", "vfs"):
        flags = (f"--storage-driver={driver}", f"--root={CACHE / driver}", f"--runroot={CACHE / driver}-run")
        if subprocess.run(["buildah", *flags, "images"], capture_output=True).returncode == 0:
            break
    return flags


def _buildah(*arguments):
    return _output("buildah", *_storage(), *arguments)


def _base():
    """The name of an image of the Debian release that the Dockerfile's own base has. It is made on first use."""
    [release] = re.findall(r"^ARG BASE=python:\S+-(\w+)$", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    name = f"localhost/debian-python:{release}"
    if name in _buildah("images", "--format={{.Name}}:{{.Tag}}").split():
        return name
    mirrors = _output("apt-get", "indextargets", "--format=$(REPO_URI)", "Label: Debian").split()
    if not mirrors:
        pytest.skip("needs a Debian mirror among apt's sources, and `apt-get update`")
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        root = Path(folder, "root")
        _output("debootstrap", "--variant=minbase", f"--include={_BASE_PACKAGES}", release, root, mirrors[0])
        shutil.rmtree(root / "var/cache/apt/archives")
        container = _buildah("from", "scratch")
        _buildah("add", container, root, "/")
    _buildah("config", "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", container)
    _buildah("commit", "--rm", container, name)
    return name


def _pip_flags():
    """Build flags that give pip this host's settings and the files that those name. None of it stays in the image."""
    listed = dict(line.split("=", 1) for line in _output(sys.executable, "-m", "pip", "config", "list").splitlines())
    settings = {
        name: ast.literal_eval(listed[f"{section}.{name}"])
        for section in ("global", "install", ":env:")
        for name in _PIP_SETTINGS
        if f"{section}.{name}" in listed
    }
    paths = [Path(word) for value in settings.values() for word in value.split() if word.startswith("/")]
    lines = [f"{name} = {' '.join(value.split())}" for name, value in settings.items()]
    (CACHE / "pip.conf").write_text("\n".join(["[global]", *lines, ""]))
    flags = [f"--volume={CACHE / 'pip.conf'}:/etc/pip.conf:ro", *(f"--volume={path}:{path}:ro" for path in paths)]
    with_torch = [path for path in paths if any(path.glob("torch-*+cpu-*.whl"))]
    return flags + [f"--build-arg=TORCH_INDEX_URL={path.as_uri()}" for path in with_torch[:1]]


@contextmanager
def built_image():
    """The CPU image, with its files mounted."""
    if os.geteuid() or not all(map(shutil.which, ("buildah", "debootstrap"))):
        pytest.skip("needs root, buildah and debootstrap")
    CACHE.mkdir(mode=0o700, parents=True, exist_ok=True)
    flags = ("--isolation=chroot", "--layers", "--pull-never", f"--build-arg=BASE={_base()}", *_pip_flags())
    for stage in _STAGES:  # each gets a name, so that pruning takes only the layers of earlier builds
        name = f"localhost/splitfire:{stage}"
        print(_buildah("bud", *flags, f"--target={stage}", f"--tag={name}", ROOT))
    _buildah("rmi", "--prune")
    config = json.loads(_buildah("inspect", "--type=image", name))["OCIv1"]["config"]
    container = _buildah("from", "--pull-never", name)
    try:
        yield Image(Path(_buildah("mount", container)), config)
    finally:
        _buildah("rm", container)
