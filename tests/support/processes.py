"""Looking at processes that a test started."""

from contextlib import suppress

import psutil


def children_of(command):
    return psutil.Process(command.process.pid).children(recursive=True)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def title_of(process):
    """What `ps` shows, or nothing once the process has gone."""
    with suppress(psutil.Error):
        return " ".join(process.cmdline()).strip()
    return ""
