"""Reads text that arrives in pieces, as if it were all there.

Each step is a generator, which yields when it needs more text. So a reader built of steps goes through the text once,
and its result cannot depend on where the pieces were cut.
"""

import re
from collections.abc import Generator, Sequence
from io import StringIO
from typing import TypeVar

T = TypeVar("T")
Step = Generator[None, None, T]

_SPACE = re.compile(r"\s*")


class Cursor:
    """A place in the text. What it has passed is set aside, so a piece costs the same however long a call grows."""

    def __init__(self) -> None:
        self.text = ""  # the last piece, and what had not been passed when that came
        self.at = 0  # in `text`
        self.ended = False
        self._aside = StringIO()  # what lies between the last `take` and `text`
        self._aside_chars = 0

    @property
    def position(self) -> int:
        """The number of characters passed since the last `take`."""
        return self._aside_chars + self.at

    def feed(self, piece: str, *, last: bool) -> None:
        if self.at:
            self._aside_chars += self._aside.write(self.text[: self.at])
        self.text, self.at, self.ended = self.text[self.at :] + piece, 0, last

    def since(self, position: int) -> str:
        """Returns the text from an earlier `position` up to the cursor."""
        if position >= self._aside_chars:
            return self.text[position - self._aside_chars : self.at]
        self._aside.seek(position)
        return self._aside.read() + self.text[: self.at]

    def take(self) -> str:
        """Returns what has been passed, which is then forgotten."""
        passed = self.text[: self.at]
        if self._aside_chars:
            passed = self._aside.getvalue() + passed
            self._aside, self._aside_chars = StringIO(), 0
        self.text, self.at = self.text[self.at :], 0
        return passed

    def peek(self) -> Step[str]:
        """Returns the next character without consuming it, or the empty string at the end."""
        while self.at == len(self.text) and not self.ended:
            yield
        return self.text[self.at : self.at + 1]

    def accept(self, literal: str, *, or_cut_short: bool = False) -> Step[bool]:
        """Passes `literal`, if it is next."""
        while (ahead := self.text[self.at : self.at + len(literal)]) != literal:
            if not literal.startswith(ahead) or (self.ended and not or_cut_short):
                return False
            if self.ended:
                break
            yield
        self.at += len(ahead)
        return True

    def span(self, characters: re.Pattern[str]) -> Step[str]:
        """Passes a run of characters. The pattern is a class and a star."""
        start = self.position
        while True:
            match = characters.match(self.text, self.at)
            self.at = match.end() if match else self.at
            if self.at < len(self.text) or self.ended:
                return self.since(start)
            yield

    def skip_space(self) -> Step[str]:
        return self.span(_SPACE)

    def seek(self, markers: Sequence[str]) -> str | None:
        """Goes up to the first marker, and says which it is. With none, goes as far as it is sure that none starts."""
        found = [(start, marker) for marker in markers if (start := self.text.find(marker, self.at)) >= 0]
        if found:
            self.at, marker = min(found)
            return marker
        partials = () if self.ended else (_start_of_partial(self.text, marker) for marker in markers)
        self.at = max(self.at, min(partials, default=len(self.text)))
        return None


def _start_of_partial(text: str, marker: str) -> int:
    """Returns where the longest ending of `text` that opens `marker` begins, or the text's length."""
    start = text.find(marker[0], max(0, len(text) - len(marker)))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return len(text) if start < 0 else start
