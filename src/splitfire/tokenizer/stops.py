"""Finds stop strings in text that arrives in pieces."""

from array import array
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable

# Stands for a skipped special token on its way to the matcher. No decoded text has half of a surrogate pair.
_PLACEHOLDER = "\ud800"
_INDEX_BITS = 16
_INDEX_MASK = (1 << _INDEX_BITS) - 1


class StopStrings:
    """An Aho-Corasick automaton over one request's stop strings, which all of its completions share.

    A state is a prefix of a stop string: its length, shifted, and the index of the first string that begins with it.
    States are linked only when a completion reaches them, so that long strings cost next to nothing to set up. The
    aho-corasick packages build every state first, and cannot say how much text to hold back.
    """

    def __init__(self, stops: Iterable[str]) -> None:
        self.strings = strings = sorted(set(stops))
        self.first_characters = frozenset(stop[0] for stop in strings)
        # For each string, the length of the prefix that it shares with the one before. Longer prefixes are its own.
        self._shared = shared = [0, *map(_common_length, strings, strings[1:])]
        self._branches: dict[tuple[int, str], int] = {}
        for index in range(1, len(strings)):
            length, owner = shared[index], index - 1
            while owner and shared[owner] >= length:
                owner -= 1
            self._branches[length << _INDEX_BITS | owner, strings[index][length]] = (length + 1) << _INDEX_BITS | index
        # For each string's own states: the longest proper suffix that is a state, and the longest stop string that it
        # ends with, or -1.
        self._fallbacks = [array("i") for _ in strings]
        self._matches = [array("h") for _ in strings]

    def step(self, state: int, character: str) -> int:
        """Returns the state after one more character, in amortised constant time."""
        unlinked, reached = [], 0
        while True:
            length, index = state >> _INDEX_BITS, state & _INDEX_MASK
            if self.strings[index][length : length + 1] == character:
                child = state + (1 << _INDEX_BITS)
            else:
                child = self._branches.get((state, character), 0)
            if child:
                own = child & _INDEX_MASK
                if length - self._shared[own] < len(self._fallbacks[own]):
                    reached = child
                    break
                unlinked.append(child)
            if not state:
                break
            state = self._fallbacks[index][length - self._shared[index] - 1]
        for child in reversed(unlinked):
            own = child & _INDEX_MASK
            is_whole = child >> _INDEX_BITS == len(self.strings[own])
            self._matches[own].append(own if is_whole else self.match(reached))
            self._fallbacks[own].append(reached)
            reached = child
        return reached

    def match(self, state: int) -> int:
        """Returns the index of the longest stop string that ends at `state`, or -1."""
        index = state & _INDEX_MASK
        return self._matches[index][(state >> _INDEX_BITS) - self._shared[index] - 1] if state else -1


class StopMatcher:
    """Matches one completion against its stop strings, and holds back an ending that may yet become one.

    The stop string that is complete first wins, so the result does not depend on where the pieces were cut.
    """

    __slots__ = ("_chars", "_skipped_spans", "_spellings", "_state", "enabled", "stopped", "stops")

    def __init__(self, stops: StopStrings) -> None:
        self.stops = stops
        self.enabled = True  # while it is not, a stop string that ends is only text
        self.stopped = ""  # the stop string, once one is complete
        self._state = 0  # which is also the text that is held back
        self._spellings: deque[str] = deque()  # of the placeholders that are on their way
        self._skipped_spans: deque[range] = deque()  # those spellings' places in the text, until they are let go
        self._chars = 0  # that have been let go, while there are such spans

    def placeholder(self, spelling: str) -> str:
        """Returns what to push for a skipped special token: it is matched as `spelling`, and adds no text."""
        self._spellings.append(spelling)
        return _PLACEHOLDER

    def push(self, piece: str) -> str:
        """Returns the text that is now certain. Once `stopped` is set, that was the last of it."""
        if self._spellings:
            piece = self._spell_out(piece)
        stops, state = self.stops, self._state
        if not state and stops.first_characters.isdisjoint(piece):
            return self._let_go(piece, len(piece), 0) if self._skipped_spans else piece
        for chars, character in enumerate(piece, 1):
            state = stops.step(state, character)
            if (index := stops.match(state)) >= 0 and self.enabled:
                self.stopped = stops.strings[index]
                return self._let_go(piece, chars - len(self.stopped), 0)
        return self._let_go(piece, len(piece) - (state >> _INDEX_BITS), state)

    def flush(self) -> str:
        """Returns what was held back, when the text ends for another reason."""
        return self._let_go("", 0, 0)

    def _spell_out(self, piece: str) -> str:
        text, *rest = piece.split(_PLACEHOLDER)
        for part in rest:
            spelling, start = self._spellings.popleft(), self._chars + (self._state >> _INDEX_BITS) + len(text)
            self._skipped_spans.append(range(start, start + len(spelling)))
            text += spelling + part
        return text

    def _let_go(self, piece: str, end: int, next_state: int) -> str:
        """Returns the held text and `piece` up to `end`, which is negative for a place in the held text."""
        held_chars, stop = self._state >> _INDEX_BITS, self.stops.strings[self._state & _INDEX_MASK]
        self._state = next_state
        text = stop[:held_chars] + piece[:end] if end > 0 else stop[: held_chars + end]
        return self._without_skipped(text) if self._skipped_spans else text

    def _without_skipped(self, text: str) -> str:
        spans, start = self._skipped_spans, self._chars
        self._chars += len(text)
        kept, at = [], 0
        while spans and spans[0].start < self._chars:
            kept.append(text[at : max(spans[0].start - start, 0)])
            at = spans[0].stop - start
            if spans[0].stop > self._chars:
                break
            spans.popleft()
        return "".join(kept) + text[at:]


def _common_length(first: str, second: str) -> int:
    return bisect_left(range(len(first)), True, key=lambda at: not second.startswith(first[: at + 1]))
