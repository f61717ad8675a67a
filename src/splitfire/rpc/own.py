"""This process's credentials, which are set once at its start and used by each of its servers and channels."""

from splitfire.config import Security

_security = Security()


def set_security(security: Security) -> None:
    global _security
    _security = security


def security() -> Security:
    return _security
