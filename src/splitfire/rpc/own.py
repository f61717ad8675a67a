"""An old name for part of `splitfire.process.credentials`."""

from splitfire.process.credentials import security, set_security

__all__ = ["security", "set_security"]
