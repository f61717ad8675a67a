"""An old name for part of `splitfire.process.lifecycle`."""

from splitfire.process.lifecycle import drain

__all__ = ["drain"]
