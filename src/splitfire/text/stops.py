"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopMatcher:
    """Lets text through, but for an ending that may yet become a stop string.

    The stop string that is complete first wins, so the result does not depend on where the pieces were cut.
    """

    __slots__ = ("_held", "_stops", "stopped")

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = tuple(stops)
        self._held = ""
        self.stopped = ""  # the stop string, once one is complete

    def push(self, piece: str) -> str:
        """The text that is now certain. Once `stopped` is set, that was the last of it."""
        text = self._held + piece
        matches = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            end, start = min(matches)
            self.stopped, self._held = text[start:end], ""
            return text[:start]
        certain = min((start_of_partial(text, stop) for stop in self._stops), default=len(text))
        self._held = text[certain:]
        return text[:certain]

    def flush(self) -> str:
        """What was held back, when the reply ends for another reason."""
        text, self._held = self._held, ""
        return text


def start_of_partial(text: str, stop: str) -> int:
    """Where the longest ending of `text` that opens `stop` begins, or the text's length."""
    start = text.find(stop[0], max(0, len(text) - len(stop)))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
