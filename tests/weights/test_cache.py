import ctypes
import errno
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from structlog.testing import capture_logs

from splitfire.files import cache_folder
from splitfire.loading import weight_cache as cache_module
from splitfire.loading.weight_cache import cached_blobs
from support.checkpoints import flip_bit

ROOMY = 1 << 30
SIZES = {"odd": 1001, "empty": 0, "large": 9_000_001, "one": 1, "last": 4096}
BLOBS = {name: np.random.default_rng(size).integers(0, 256, size, np.uint8) for name, size in SIZES.items()}
# Stops in the middle of a build until it is sent a line.
WORKER = """
import resource, sys, numpy as np, structlog
from splitfire.loading.weight_cache import cached_blobs
structlog.configure(logger_factory=structlog.PrintLoggerFactory(sys.stderr))
def build():
    yield "a", np.full(5_000_000, 7, np.uint8)
    print("building", flush=True)
    sys.stdin.readline()
    yield "b", np.full(10, 9, np.uint8)
if sys.argv[1:]:
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[1]),) * 2)
print("asking", flush=True)
print([int(blob.sum()) for blob in cached_blobs(b"key", build, 1 << 30).values()])
"""
WORKER_SUMS = "[35000000, 90]\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SPLITFIRE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache/weights"


@pytest.fixture
def start_worker():
    def start(*arguments):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        worker = stack.enter_context(
            subprocess.Popen([sys.executable, "-P", "-c", WORKER, *arguments], text=True, **pipes)
        )
        stack.callback(worker.kill)
        assert worker.stdout.readline() == "asking\n"
        return worker

    with ExitStack() as stack:
        yield start


def finish(worker):
    worker.stdin.close()
    return worker.stdout.read(), worker.stderr.read()


def load(key=b"key", limit_bytes=ROOMY, blobs=BLOBS):
    """Checks the blobs, and returns how many builds and which warnings it took."""
    builds = []

    def build():
        builds.append(key)
        yield from blobs.items()

    with capture_logs() as logs:
        found = cached_blobs(key, build, limit_bytes)
    assert list(found) == list(blobs)
    for name, blob in found.items():
        assert np.array_equal(blob, blobs[name])
        assert blob.ctypes.data % 64 == 0
        assert not blob.flags.writeable
        ctypes.string_at(blob.ctypes.data + blob.size, 4096)  # a crash if the slack is not there
    assert next(iter(found.values())).ctypes.data % (2 << 20) == 0
    return len(builds), [" ".join(map(str, entry.values())) for entry in logs]


def test_an_entry_is_built_once_for_each_key(folder):
    assert [load(), load(), load(b"other"), load()] == [(1, []), (0, []), (1, []), (0, [])]
    assert [path.suffix for path in folder.iterdir()] == [".blobs"] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_mapping_is_shared_outlives_its_file_and_ends_with_its_blobs(folder):
    def mappings():
        return [line.split()[1] for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line]

    blob = cached_blobs(b"key", lambda: iter(BLOBS.items()), ROOMY)["large"]
    assert mappings() == ["r--s"]
    shutil.rmtree(folder)
    assert np.array_equal(blob, BLOBS["large"])
    del blob
    assert mappings() == []


@pytest.mark.parametrize("limit_bytes", [0, ROOMY])
def test_a_builder_may_reuse_its_buffer(limit_bytes, monkeypatch):
    monkeypatch.setattr(cache_module, "_PRIVATE_REGION_BYTES", 10_000)

    def build():
        buffer = np.empty(3000, np.uint8)
        for value in range(5):
            buffer[:] = value
            yield str(value), buffer

    assert [set(blob) for blob in cached_blobs(b"key", build, limit_bytes).values()] == [{0}, {1}, {2}, {3}, {4}]


@pytest.mark.parametrize(
    "damage",
    [
        *(lambda path, offset=offset: flip_bit(path, offset) for offset in (0, 1010, 5_000_000, -20, -10, -1)),
        *(lambda path, size=size: os.truncate(path, size) for size in (0, 10, 5_000_000, 20_000_000)),
    ],
)
def test_a_damaged_entry_is_rebuilt(folder, damage):
    load()
    (entry,) = folder.iterdir()
    damage(entry)
    builds, (warning,) = load()
    assert builds == 1
    assert str(entry) in warning
    assert load() == (0, [])


def test_another_keys_entry_is_not_taken_for_ours(folder):
    load()
    (ours,) = folder.iterdir()
    load(b"other", blobs={"one": BLOBS["one"]})
    (theirs,) = set(folder.iterdir()) - {ours}
    theirs.replace(ours)
    assert load()[0] == 1


def test_the_least_recently_used_entry_goes_first(folder):
    limit_bytes = 20_000_000  # two entries
    for key in (b"a", b"b", b"a", b"c"):
        load(key, limit_bytes)
        for path in folder.iterdir():  # time passes
            os.utime(path, (0, path.stat().st_mtime - 10))
    assert sum(path.stat().st_size for path in folder.iterdir()) <= limit_bytes
    assert [load(key, limit_bytes)[0] for key in (b"a", b"c", b"b")] == [0, 0, 1]


def test_room_is_made_before_a_build(folder):
    load(b"old")

    def build():
        assert not list(folder.glob("*.blobs"))
        yield from BLOBS.items()

    assert list(cached_blobs(b"new", build, 12_000_000, expected_bytes=8_000_000)) == list(BLOBS)


def test_a_build_that_cannot_fit_is_not_begun(folder):
    assert list(cached_blobs(b"key", lambda: iter(BLOBS.items()), 5_000_000, expected_bytes=8_000_000)) == list(BLOBS)
    assert not folder.exists()


def test_turned_off_it_writes_nothing_and_says_nothing(folder):
    assert load(limit_bytes=0) == (1, [])
    assert not folder.parent.exists()


@pytest.mark.parametrize("cached_before", [False, True])
def test_weights_beyond_the_limit_are_served_with_one_warning(folder, cached_before):
    if cached_before:
        load()
    load(b"small", blobs={"one": BLOBS["one"]})
    _, (warning,) = load(limit_bytes=5_000_000)
    assert "larger than its limit" in warning
    (small,) = folder.iterdir()
    assert small.stat().st_size < 5000


def test_a_folder_that_cannot_be_made_gives_one_warning(folder):
    folder.parent.touch()
    builds, (warning,) = load()
    assert builds == 1
    assert str(folder) in warning


def test_a_read_only_disk_serves_what_it_has_and_warns_of_the_rest(monkeypatch):
    def refuse(*_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    load()
    # File modes would not stop root.
    monkeypatch.setattr(os, "open", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    assert load() == (0, [])
    _, (warning,) = load(b"other")
    assert "Read-only file system" in warning


def test_a_disk_that_fills_up_gives_one_warning(folder, start_worker):
    output, log = finish(start_worker("1000000"))
    assert output.endswith(WORKER_SUMS)
    assert log.count("cannot use the weight cache") == len(log.splitlines()) == 1
    assert not list(folder.iterdir())


def test_a_failed_build_is_passed_on_and_leaves_nothing(folder):
    def build():
        yield "a", BLOBS["large"]
        raise RuntimeError("no more")

    with pytest.raises(RuntimeError, match="no more"):
        cached_blobs(b"key", build, ROOMY)
    assert not list(folder.iterdir())


def test_of_racing_processes_one_builds_and_the_others_map(folder, start_worker):
    builder = start_worker()
    assert builder.stdout.readline() == "building\n"
    waiters = [start_worker(), start_worker()]
    assert load(b"other") == (1, [])  # neither waits for that build nor disturbs it
    assert [finish(worker) for worker in (builder, *waiters)] == [(WORKER_SUMS, "")] * 3
    assert [path.suffix for path in folder.iterdir()] == [".blobs"] * 2


def test_a_waiter_takes_over_from_a_killed_builder(folder, start_worker):
    builder = start_worker()
    assert builder.stdout.readline() == "building\n"
    waiter = start_worker()
    builder.kill()
    assert finish(waiter) == ("building\n" + WORKER_SUMS, "")
    assert [path.suffix for path in folder.iterdir()] == [".blobs"]


def test_any_later_start_removes_what_a_killed_builder_left(folder, start_worker):
    load(b"other")
    builder = start_worker()
    assert builder.stdout.readline() == "building\n"
    builder.kill()
    builder.wait()
    assert len(list(folder.iterdir())) == 2
    assert load(b"other") == (0, [])
    assert [path.suffix for path in folder.iterdir()] == [".blobs"]


def test_the_folder_follows_the_environment(monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    monkeypatch.setenv("XDG_CACHE_HOME", "/xdg")
    monkeypatch.setenv("SPLITFIRE_CACHE_DIR", "/ours")
    assert cache_folder() == Path("/ours")
    monkeypatch.delenv("SPLITFIRE_CACHE_DIR")
    assert cache_folder() == Path("/xdg/splitfire")
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache_folder() == Path("/home/someone/.cache/splitfire")
