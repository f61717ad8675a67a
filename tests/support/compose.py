"""The Compose files as Compose itself resolves them, which takes no Docker engine."""

import json
import os
import shutil
import ssl
import subprocess
from functools import cache
from pathlib import Path

import pytest
import trustme

from support.image import ROOT, image_environment

ROLES = ("gateway", "prefill", "decode", "kvstore")


@cache
def _program():
    program = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    if not shutil.which(program[0]) or subprocess.run([*program, "version"], capture_output=True).returncode:
        pytest.skip("needs docker-compose, which conda-forge has")
    return program


def read_project(folder, files=("compose.yaml",), **variables):
    """The services, with only these variables in the shell. The project is copied to `folder`, without your .env."""
    for file in ROOT.glob("compose*.yaml"):
        shutil.copy(file, folder)
    shutil.copytree(ROOT / "deploy", folder / "deploy", dirs_exist_ok=True)
    flags = [f"--file={file}" for file in files]
    # Compose would take these for its own tracing too, so they come by a file.
    if tracing := [f"{name}={variables.pop(name)}\n" for name in list(variables) if name.startswith("OTEL_")]:
        (folder / "tracing.env").write_text("".join(tracing))
        flags.append("--env-file=tracing.env")
    outcome = subprocess.run(
        [*_program(), *flags, "config", "--format=json"],
        env={name: os.environ[name] for name in ("PATH", "HOME")} | variables,
        cwd=folder,
        capture_output=True,
        text=True,
    )
    assert (outcome.returncode, outcome.stderr) == (0, ""), outcome.stderr  # an unset variable would bring a warning
    return json.loads(outcome.stdout)["services"]


def container_environment(service, of_image):
    """The variables in the service's container. One that is listed with no value is removed, even the image's."""
    return {name: value for name, value in (of_image | service["environment"]).items() if value is not None}


def outside_environment(service, volumes):
    """The same for a plain process: a mounted path becomes its source, and a volume is a folder in `volumes`."""

    def outside(value):
        for mount in service["volumes"]:
            if Path(value).is_relative_to(mount["target"]):
                return str(volumes / mount["source"] / Path(value).relative_to(mount["target"]))
        return value

    return {name: outside(value) for name, value in container_environment(service, image_environment()).items()}


def tls_settings(folder, *names, mutual=True):
    """The variables for one certificate with all these names, and a client's context that trusts it."""
    authority = trustme.CA()
    leaf = authority.issue_cert(*names)
    files = {
        "SPLITFIRE_TLS_CERT": leaf.cert_chain_pems[0],
        "SPLITFIRE_TLS_KEY": leaf.private_key_pem,
        "SPLITFIRE_TLS_CA" if mutual else "SSL_CERT_FILE": authority.cert_pem,
    }
    for name, pem in files.items():
        pem.write_to_path(folder / name)
    client = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
    return {name: str(folder / name) for name in files}, client
