import os
import subprocess
import sys

import pytest

from splitfire import host
from splitfire.config import GIB

V1 = "4:memory:/a/b\n1:cpu,cpuacct:/a/b\n0::/\n"
V2 = "0::/a/b\n"


@pytest.mark.parametrize(
    ("membership", "files", "cores", "memory_bytes"),
    [
        ("", {}, 8, 16 * GIB),
        (V2, {"a/b/cpu.max": "max 100000", "a/b/memory.max": "max", "a/b/memory.current": "5"}, 8, 16 * GIB),
        (V2, {"a/b/cpu.max": "600000 100000", "a/cpu.max": "250000 100000"}, 2, 16 * GIB),
        (V2, {"cpu.max": "10000 100000", "memory.max": "900", "memory.current": "1000"}, 1, 0),
        (
            V2,
            {"a/memory.max": "900", "a/memory.current": "800", "a/memory.stat": "inactive_file 20\nactive_file 3"},
            8,
            123,
        ),
        (V1, {"cpu/a/b/cpu.cfs_quota_us": "-1", "cpu/a/b/cpu.cfs_period_us": "100000"}, 8, 16 * GIB),
        (
            V1,
            {
                "cpu/cpu.cfs_quota_us": "300000",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/a/b/memory.limit_in_bytes": "900",
                "memory/a/b/memory.usage_in_bytes": "800",
                "memory/a/b/memory.stat": "inactive_file 1\ntotal_inactive_file 20",
            },
            3,
            120,
        ),
    ],
)
def test_limits_follow_the_tightest_cgroup(membership, files, cores, memory_bytes, tmp_path, monkeypatch):
    for name, text in {"self/cgroup": membership, "meminfo": "MemAvailable:  16777216 kB", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host, "_PROC", tmp_path)
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host, "_LINUX", True)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    assert (host.usable_cores(), host.available_memory_bytes()) == (cores, memory_bytes)


both_ways = pytest.mark.parametrize("linux", sorted({False, sys.platform == "linux"}))


@both_ways
def test_anonymous_memory_is_sparse_and_has_no_path(linux, monkeypatch):
    monkeypatch.setattr(host, "_LINUX", linux)
    with os.fdopen(host.anonymous_memory(GIB, "test"), "rb") as memory:
        stat = os.fstat(memory.fileno())
    assert (stat.st_size, stat.st_blocks, stat.st_nlink) == (GIB, 0, 0)


PARENT = """
import os, time
from splitfire import host
host._LINUX = {linux}
parent = os.getpid()
if os.fork() == 0:
    while {late} and os.getppid() == parent:
        time.sleep(0.01)
    if {late}:
        print("waiting", flush=True)
    host.exit_with_parent(parent)
    if not {late}:
        print("waiting", flush=True)
    time.sleep(20)
    print("survived", flush=True)
elif not {late}:
    time.sleep(60)
"""


@both_ways
@pytest.mark.parametrize("late", [False, True], ids=["killed", "already dead"])
def test_a_child_dies_with_its_parent(linux, late):
    script = PARENT.format(linux=linux, late=late)
    with subprocess.Popen([sys.executable, "-P", "-c", script], stdout=subprocess.PIPE, text=True) as parent:
        assert parent.stdout.readline() == "waiting\n"
        parent.kill()
        assert parent.stdout.read() == ""  # ends when the child, which shares the pipe, is gone
