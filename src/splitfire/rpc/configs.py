"""An old name for part of `splitfire.config`."""

from splitfire.config import config_from_json

__all__ = ["config_from_json"]
