"""The host's cores, memory and process controls. Every Linux-only call is here, each with a POSIX fallback."""

import math
import os
import platform
import signal
import socket
import struct
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

_LINUX = sys.platform == "linux"
_PROC = Path("/proc")
_CGROUPS = Path("/sys/fs/cgroup")
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_WARM_BYTES, _WARM_CHUNK_BYTES, _WARM_S = 256 << 20, 2 << 20, 1.0
_SOL_LOCAL, _LOCAL_PEERCRED = 0, 1  # macOS and the BSDs


def cpu_name() -> str:
    names = (line.partition(":")[2].strip() for line in _text(_PROC / "cpuinfo").splitlines() if "model name" in line)
    return next(names, platform.machine())


def usable_cores() -> int:
    """Counts the cores in the affinity mask, or fewer under a cgroup's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if _LINUX else os.cpu_count() or 1
    for folder in _cgroup_folders("cpu"):
        match _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us"):
            case [quota, period] if quota.isdigit():
                # Rounded down: a pool that overruns its quota is stalled as a whole.
                cores = min(cores, math.floor(int(quota) / int(period)))
    return max(cores, 1)


def available_memory_bytes() -> int:
    """Returns what can be allocated without swapping or meeting a cgroup's limit. File caches count as free."""
    available = 1024 * _field(_PROC / "meminfo", "MemAvailable:")
    if not available:
        # POSIX tells only the total.
        available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    for folder in _cgroup_folders("memory"):
        for limit_file, usage_file, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            match _words(folder / limit_file) + _words(folder / usage_file):
                case [limit, usage] if limit.isdigit():
                    cached = sum(
                        _field(folder / "memory.stat", f"{prefix}{age}_file") for age in ("active", "inactive")
                    )
                    available = min(available, int(limit) - int(usage) + cached)
    return max(available, 0)


def anonymous_memory(size_bytes: int, name: str) -> int:
    """Returns a descriptor of zeroed, sparse memory with no path, which is freed when its last user exits."""
    if _LINUX:
        fd = os.memfd_create(name)
    else:
        fd, path = tempfile.mkstemp(prefix=name)
        Path(path).unlink()
    try:
        os.ftruncate(fd, size_bytes)
    except OSError:
        os.close(fd)
        raise
    return fd


def chunks_to_warm(size_bytes: int) -> Iterator[tuple[int, int]]:
    """Yields the start and end of each chunk of new memory that is worth prefaulting at start-up.

    In a virtual machine a first write can cost 4 ms a MiB, which would slow the first long prompts by a fifth.
    Both limits keep the start quick; the rest of a large pool is paid for as it is used.
    """
    deadline = time.monotonic() + _WARM_S
    for start in range(0, min(size_bytes, _WARM_BYTES), _WARM_CHUNK_BYTES):
        if time.monotonic() > deadline:
            return
        yield start, min(start + _WARM_CHUNK_BYTES, size_bytes)


def local_socket_address(name: str) -> str:
    """Returns the address for a Unix socket. On Linux it is abstract, so even SIGKILL leaves no file."""
    return f"\0{name}" if _LINUX else str(Path(tempfile.gettempdir()) / name)


def peer_is_same_user(connection: socket.socket) -> bool:
    """Returns whether the peer runs as our user. An abstract socket has no permissions, so both ends must ask."""
    level, option, size = (socket.SOL_SOCKET, socket.SO_PEERCRED, 12) if _LINUX else (_SOL_LOCAL, _LOCAL_PEERCRED, 76)
    # The user id is the second word of both `struct ucred` and `struct xucred`.
    uid: int = struct.unpack_from("II", connection.getsockopt(level, option, size))[1]
    return uid == os.geteuid()


def exit_with_parent(parent_pid: int) -> None:
    """Has this process killed when its parent dies, however it dies.

    On Linux the parent is the thread that started this process, so that thread must last.
    """
    if not (_LINUX and _ask_for_death_signal()):
        threading.Thread(target=_watch_parent, args=(parent_pid,), name="parent-watcher", daemon=True).start()
    elif os.getppid() != parent_pid:  # it died before the request took effect
        os.kill(os.getpid(), signal.SIGKILL)


def adopt_orphans() -> bool:
    """Makes this process the parent of each descendant that loses its own. Returns whether it could: only Linux can."""
    return _LINUX and _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def _ask_for_death_signal() -> bool:
    return _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _prctl(option: int, value: int) -> bool:
    import ctypes

    return bool(ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value)) == 0)


def _watch_parent(parent_pid: int) -> None:
    while os.getppid() == parent_pid:
        time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGKILL)


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Yields this process's cgroup and its ancestors, in version 1 or 2. A container may see only the topmost."""
    for line in _text(_PROC / "self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = _CGROUPS / controller if controllers else _CGROUPS
            group = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _field(path: Path, name: str) -> int:
    """Returns the number after `name`, or 0."""
    words = _words(path)
    return int(words[words.index(name) + 1]) if name in words else 0
