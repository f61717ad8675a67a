"""Nothing that is written from a checkpoint is open to more users than the checkpoint is."""

import os
import struct

import pytest

from splitfire.config import Device, WorkerConfig
from splitfire.engine.runner import load_runner
from splitfire.loading.packed.packing import pack_folder
from support.checkpoints import bf16, write_model
from support.cli import invoke
from support.pinned import pinned_model

OTHER_GROUP = 54321


@pytest.fixture(autouse=True)
def _usual_umask():
    previous = os.umask(0o022)
    yield
    os.umask(previous)


@pytest.fixture
def original(tmp_path):
    folder = write_model(tmp_path / "original", {"a": bf16((64, 64)), "b": bf16((64,))}, shards=2)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")
    return folder


def modes(folder):
    return {str(path.relative_to(folder)): path.stat().st_mode & 0o777 for path in (folder, *folder.rglob("*"))}


def pack(source, target):
    outcome = invoke("pack", source, target)
    assert outcome.status == 0, outcome
    return target


@pytest.mark.parametrize(("folder_mode", "file_mode"), [(0o700, 0o600), (0o755, 0o640), (0o775, 0o664), (0o500, 0o400)])
def test_pack_and_unpack_keep_every_mode(original, tmp_path, folder_mode, file_mode):
    for path in (original, *original.rglob("*")):
        path.chmod(folder_mode if path.is_dir() else file_mode)
    (original / "config.json").chmod(0o644)
    packed = modes(pack(original, tmp_path / "packed"))
    assert packed.pop(".") == packed.pop("additional_chat_templates") == folder_mode
    assert packed.pop("config.json") == 0o644
    assert set(packed.values()) == {file_mode}
    assert invoke("unpack", tmp_path / "packed", tmp_path / "restored").status == 0
    assert modes(tmp_path / "restored") == modes(original)


def test_the_unfinished_folder_is_private_and_a_private_target_stays_so(original, tmp_path):
    (tmp_path / ".packed.splitfire-partial").mkdir()  # as a killed run left it
    (tmp_path / "packed").mkdir(0o700)
    seen = set()
    pack_folder(original, tmp_path / "packed", lambda *_: seen.add(modes(tmp_path)[".packed.splitfire-partial"]))
    assert seen == {0o700} == {modes(tmp_path)["packed"]}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder to any group")
def test_the_group_is_kept_or_else_gets_no_access(original, tmp_path, monkeypatch):
    os.chown(original, -1, OTHER_GROUP)
    original.chmod(0o750)
    kept = pack(original, tmp_path / "kept").stat()
    assert (kept.st_gid, kept.st_mode & 0o777) == (OTHER_GROUP, 0o750)

    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "chown", refuse)
    assert modes(pack(original, tmp_path / "closed"))["."] == 0o700


def test_an_access_list_is_kept(original, tmp_path):
    """With a list, the mode's group bits are only a mask. Alone, they would let the folder's group in."""
    entries = [(0x01, 7, -1), (0x02, 5, 54321), (0x04, 0, -1), (0x10, 5, -1), (0x20, 0, -1)]
    name, access = "system.posix_acl_access", b"\2\0\0\0" + b"".join(struct.pack("<HHi", *each) for each in entries)
    try:
        os.setxattr(original, name, access)
    except (AttributeError, OSError):
        pytest.skip("this file system has no POSIX access lists")
    assert os.getxattr(pack(original, tmp_path / "packed"), name) == access


def test_the_weight_cache_is_private(tmp_path, monkeypatch):
    monkeypatch.setenv("SPLITFIRE_CACHE_DIR", str(cache := tmp_path / "cache"))
    folder = pinned_model("llama", tmp_path / "model")
    load_runner(WorkerConfig(str(folder), device=Device.CPU, threads=1, kv_cache_bytes=1 << 22), 16)
    assert (modes(cache)["weights"], modes(cache)["digests"]) == (0o700, 0o700)
    assert set(modes(cache / "weights").values()) == {0o700, 0o600}
