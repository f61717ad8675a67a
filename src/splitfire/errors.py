"""Failures that a user can act on. Their messages are one line, and name the cause."""

from enum import IntEnum


class SplitfireError(Exception):
    """A command prints this without a traceback, and exits with status 1."""


class ConfigError(SplitfireError):
    """The flags cannot work on this machine or with this model."""


class CheckpointError(SplitfireError):
    """A model's files are missing, damaged or not supported."""


class Code(IntEnum):
    """The gRPC status codes that a request can fail with."""

    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    RESOURCE_EXHAUSTED = 8
    INTERNAL = 13
    UNAVAILABLE = 14
    UNAUTHENTICATED = 16


class RequestError(SplitfireError):
    """One request failed. Each front door translates this into its own form."""

    def __init__(self, message: str, code: Code = Code.INVALID_ARGUMENT, field: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.field = field


class ContextExceeded(RequestError):
    """Agents shorten their history at this error, and know it by each API's own code or words."""

    def __init__(self, message: str, field: str, tokens: int | None, max_tokens: int) -> None:
        super().__init__(message, field=field)
        self.tokens = tokens  # None if there were too many to count
        self.max_tokens = max_tokens


class HungUp(Exception):
    """The client has gone, so there is nobody to answer."""
