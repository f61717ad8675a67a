"""What each HTTP API provides to turn a request's outputs into its response."""

from collections.abc import Sequence
from typing import Protocol

from splitfire.errors import RequestError
from splitfire.services.gateway.api.validation import Json
from splitfire.services.gateway.output import CompletionOutput
from splitfire.services.gateway.request import Request


class Renderer(Protocol):
    """Renders one response, either as events or whole."""

    def start(self, request: Request) -> bytes:
        """Takes note of the accepted request, and returns a stream's first events."""

    def events(self, outputs: Sequence[CompletionOutput]) -> bytes:
        """Returns the events for one step's outputs. It runs for every token, inside the step."""

    def text_event(self, choice: int) -> tuple[bytes, bytes] | None:
        """Returns the bytes around the JSON string in a choice's later text-only events, if they never change."""

    def keep_alive(self) -> bytes:
        """Returns an event that changes nothing. It may come before `start`."""

    def last_events(self, request: Request) -> bytes: ...

    def failure_events(self, error: RequestError) -> bytes: ...

    def gather(self, outputs: Sequence[CompletionOutput]) -> None:
        """Adds to an unstreamed response, so that its work is spread over the completion's time."""

    def whole(self, request: Request) -> Json: ...
