"""Reads text that arrives in pieces, as if it were all there.

Each step is a generator, which yields when it needs more text. So a parser built of steps goes through the text once,
and its result cannot depend on where the pieces were cut.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from io import StringIO
from typing import TypeVar

T = TypeVar("T")
Step = Generator[None, None, T]

_SPACE = re.compile(r"\s*")


class Malformed(ValueError):
    """The text at the cursor is not what the format expects."""


class Cursor:
    """A position in a completion's text.

    The text that it has passed is set aside, so a piece costs the same however long a tool call grows.
    """

    def __init__(self) -> None:
        self.text = ""  # the last piece, and what had not been passed when that came
        self.at = 0  # in `text`
        self.ended = False
        self._start = 0  # in `text`: all before it has been taken
        self._aside = StringIO()  # what lies between the last `take` and `text`
        self._aside_chars = 0

    @property
    def position(self) -> int:
        """The number of characters passed since the last `take`."""
        return self._aside_chars + self.at - self._start

    @property
    def drained(self) -> bool:
        """Whether all the text so far has been passed."""
        return self.at == len(self.text)

    def feed(self, piece: str, *, last: bool) -> None:
        if self.at > self._start:
            self._aside_chars += self._aside.write(self.text[self._start : self.at])
        self.text, self.at, self._start, self.ended = self.text[self.at :] + piece, 0, 0, last

    def since(self, position: int) -> str:
        """Returns the text from an earlier `position` up to the cursor."""
        if position >= self._aside_chars:
            return self.text[self._start + position - self._aside_chars : self.at]
        self._aside.seek(position)
        return self._aside.read() + self.text[self._start : self.at]

    def move_to(self, position: int) -> None:
        """Moves to a position that the cursor has reached since the last `take`."""
        if position < self._aside_chars:
            self._aside.seek(position)
            self.text = self._aside.read() + self.text[self._start :]
            self._aside_chars, self._start = self._aside.seek(self._aside.truncate(position)), 0
        self.at = self._start + position - self._aside_chars

    def take(self) -> str:
        """Returns the text that has been passed, which is then forgotten."""
        passed, self._start = self.text[self._start : self.at], self.at
        if self._aside_chars:
            passed = self._aside.getvalue() + passed
            self._aside, self._aside_chars = StringIO(), 0
        return passed

    def peek(self, chars: int = 1) -> Step[str]:
        """Returns the next characters without passing them. There are fewer only at the end of the completion."""
        while self.at + chars > len(self.text) and not self.ended:
            yield
        return self.text[self.at : self.at + chars]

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

    def accept_any(self, literals: tuple[str, ...]) -> Step[str | None]:
        """Passes the first of the literals that is next, and returns it."""
        for literal in literals:
            if (yield from self.accept(literal)):
                return literal
        return None

    def accept_word(self, literal: str, *, or_cut_short: bool = False) -> Step[bool]:
        """Passes any white space, and then `literal` if it is next. A literal of white space always matches."""
        if literal.isspace():
            return True
        yield from self.skip_space()
        return (yield from self.accept(literal, or_cut_short=or_cut_short))

    def is_next(self, words: tuple[str, ...]) -> Step[bool]:
        """Passes white space, and returns whether one of the words is next."""
        for word in words:
            if (yield from self.accept_word(word)):
                self.at -= len(word)
                return True
        return False

    def copy_until(self, tags: tuple[str, ...], write: Callable[[str], None]) -> Step[str]:
        """Writes the text up to the first of the tags as it arrives, and returns that tag, which it does not pass."""
        while True:
            start = self.position
            tag = self.seek(tags)
            write(self.since(start))
            if tag:
                return tag
            if self.ended:
                raise Malformed
            yield

    def expect(self, literal: str) -> Step[None]:
        """Passes any white space and then `literal`, or raises Malformed."""
        if not (yield from self.accept_word(literal)):
            raise Malformed

    def advance(self, characters: re.Pattern[str]) -> str:
        """Passes as much of a run of characters as has arrived, and returns it. The pattern is a class and a star."""
        match = characters.match(self.text, self.at)
        assert match
        self.at = match.end()
        return match[0]

    def span(self, characters: re.Pattern[str]) -> Step[str]:
        """Passes a whole run of characters, and returns it. The pattern is a class and a star."""
        start = self.position
        self.advance(characters)
        while self.drained and not self.ended:
            yield
            self.advance(characters)
        return self.since(start)

    def skip_space(self) -> Step[str]:
        return self.span(_SPACE)

    def seek(self, markers: tuple[str, ...]) -> str | None:
        """Moves up to the first marker and returns it. With none, moves as far as it is certain that none starts."""
        if markers and (found := _any_of(markers).search(self.text, self.at)):
            self.at = found.start()
            return found[0]
        partials = () if self.ended else (_start_of_partial(self.text, marker) for marker in markers)
        self.at = max(self.at, min(partials, default=len(self.text)))
        return None


@cache
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)))


def _start_of_partial(text: str, marker: str) -> int:
    """Returns where the longest suffix of `text` that is a prefix of `marker` begins, or the text's length."""
    start = text.find(marker[0], max(0, len(text) - len(marker)))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return len(text) if start < 0 else start
