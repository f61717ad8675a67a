"""An old name for part of `splitfire.process.heartbeat`."""

from splitfire.process.heartbeat import start

__all__ = ["start"]
