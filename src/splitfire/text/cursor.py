"""Reads text that arrives in pieces, as if it were all there.

Each step is a generator, which yields when it needs more text. So a reader built of steps goes through the text once,
and its result cannot depend on where the pieces were cut.
"""

import re
from collections.abc import Generator, Sequence
from typing import TypeVar

from splitfire.text.stops import start_of_partial

T = TypeVar("T")
Step = Generator[None, None, T]

_SPACE = re.compile(r"\s*")


class Cursor:
    def __init__(self) -> None:
        self.text = ""  # since the last `take`
        self.at = 0
        self.ended = False

    def take(self) -> str:
        """What has been passed, which is then forgotten."""
        passed, self.text, self.at = self.text[: self.at], self.text[self.at :], 0
        return passed

    def peek(self) -> Step[str]:
        """The next character, or nothing at the end."""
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
        start = self.at
        while True:
            match = characters.match(self.text, self.at)
            self.at = match.end() if match else self.at
            if self.at < len(self.text) or self.ended:
                return self.text[start : self.at]
            yield

    def skip_space(self) -> Step[str]:
        return self.span(_SPACE)

    def seek(self, markers: Sequence[str]) -> str | None:
        """Goes up to the first marker, and says which it is. With none, goes as far as it is sure that none starts."""
        found = [(start, marker) for marker in markers if (start := self.text.find(marker, self.at)) >= 0]
        if found:
            self.at, marker = min(found)
            return marker
        partials = () if self.ended else (start_of_partial(self.text, marker) for marker in markers)
        self.at = max(self.at, min(partials, default=len(self.text)))
        return None
