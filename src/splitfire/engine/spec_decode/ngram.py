"""The n-gram proposer: drafts that a completion goes on as some earlier part of its prompt, or of itself, did."""

from array import array

import numpy as np

from splitfire.engine.sequence import Sequence
from splitfire.engine.spec_decode.acceptance import AcceptanceRates
from splitfire.engine.spec_decode.costs import StepCosts
from splitfire.engine.spec_decode.speculator import Draft

_ORDERS = (1, 2, 4, 8)  # the lengths of the n-grams that are indexed
_MOST_SLOT_BITS = 18  # 1 MiB for a sequence; in a longer text, later n-grams displace earlier ones
_MULTIPLIER = 0x9E3779B1
_WORD_BITS = 32
_WORD = (1 << _WORD_BITS) - 1

# How often a copy goes on, by how many tokens have matched: 0, 1, 2-3, 4-7, ..., 32 or more.
_PRIORS = (0, 0.2, 0.45, 0.7, 0.87, 0.93, 0.96)
_LONG_MATCH = 1 << (len(_PRIORS) - 2)
_PRIOR_DRAFT_TOKENS, _MEMORY_DRAFT_TOKENS = 8, 64
_LEAST_CHANCE = 0.05

# After an edit, a copy usually resumes where it broke off. A match there counts as this much longer.
_EDIT_TOKENS = 8
_RESUMED_MATCH = 6


class NgramProposer:
    uses_device = False

    def __init__(self) -> None:
        self._lookups: dict[Sequence, Lookup] = {}

    def propose(self, sequences: list[Sequence], costs: StepCosts, spare_rows: int) -> list[Draft]:
        for sequence in sequences:
            if sequence not in self._lookups:
                self._lookups[sequence] = Lookup(sequence.token_ids, sequence.cache.max_kv_tokens)
        return [self._lookups[sequence].propose(min(sequence.max_draft_tokens, spare_rows)) for sequence in sequences]

    def forget(self, sequence: Sequence) -> None:
        self._lookups.pop(sequence, None)


class Lookup:
    """Follows a list of tokens as it grows, at a constant cost for each.

    It learns from every token, drafted or not, so finding that a completion has begun to copy wastes no rows.
    """

    def __init__(self, token_ids: list[int], most_tokens: int) -> None:
        self._token_ids = token_ids
        slot_bits = min((2 * len(_ORDERS) * most_tokens).bit_length(), _MOST_SLOT_BITS)
        self._shift = _WORD_BITS - slot_bits
        self._ends = array("i", bytes(4 << slot_bits))  # by hash: where an n-gram last ended; 0 if nowhere
        self._acceptance = AcceptanceRates(_PRIORS, _PRIOR_DRAFT_TOKENS, _MEMORY_DRAFT_TOKENS)
        self._source = 0  # the position of the token that is expected next; 0 if none is
        self._matched = 0
        self._broke_at, self._broken_source = -_EDIT_TOKENS, 0  # of the last copy that was worth resuming
        self._seen = len(token_ids) - 1
        self._index_all(self._seen)

    def propose(self, most_tokens: int) -> Draft:
        token_ids, draft = self._token_ids, Draft()
        for position in range(self._seen, len(token_ids)):
            self._follow(position)
        self._seen = len(token_ids)
        period = len(token_ids) - self._source  # a copy that reaches its own start repeats
        for index in range(most_tokens if self._source else 0):
            chance = self._acceptance.chances[_kind(self._matched + index)]
            if draft.chance * chance < _LEAST_CHANCE:
                break
            draft.add(token_ids[self._source + index % period], chance)
        return draft

    def _follow(self, position: int) -> None:
        earlier = self._index(position + 1)
        if self._source:
            right = self._token_ids[self._source] == self._token_ids[position]
            self._acceptance.count(_kind(self._matched), right)
            if right:
                self._source += 1
                self._matched += 1
                return
            if self._matched > _RESUMED_MATCH + 1:
                self._broke_at, self._broken_source = position, self._source
        self._seek(position + 1, earlier)

    def _seek(self, end: int, earlier: list[int]) -> None:
        """Finds the longest match for the tokens before `end`; of equals, the one next to the break, or the latest."""
        matches = [(self._match(source, end), source) for source in earlier if source < end]
        self._matched, self._source = max([(0, 0), *(match for match in matches if match[0])])
        if end - self._broke_at <= _EDIT_TOKENS:
            for source in range(self._broken_source + 1, min(self._broken_source + _EDIT_TOKENS + 1, end)):
                if (matched := self._match(source, end)) and matched + _RESUMED_MATCH > self._matched:
                    self._matched, self._source = matched + _RESUMED_MATCH, source

    def _match(self, source: int, end: int) -> int:
        token_ids, matched, most = self._token_ids, 0, min(source, _LONG_MATCH)
        while matched < most and token_ids[source - matched - 1] == token_ids[end - matched - 1]:
            matched += 1
        return matched

    def _index(self, end: int) -> list[int]:
        """Enters the n-grams that end here. Returns what they replace, which may be other n-grams'."""
        earlier, code = [], 0
        for order in range(1, min(_ORDERS[-1], end) + 1):
            code = (code + self._token_ids[end - order] + 1) * _MULTIPLIER & _WORD
            if order in _ORDERS:
                earlier.append(self._ends[code >> self._shift])
                self._ends[code >> self._shift] = end
        return earlier

    def _index_all(self, end: int) -> None:
        """Does `_index` for every position up to `end` with numpy, so as not to hold up the other sequences."""
        start = max(end - len(self._ends), 0)
        tokens, ends = np.array(self._token_ids[start:end], np.uint32), np.frombuffer(self._ends, np.int32)
        codes = np.zeros(len(tokens) + 1, np.uint32)
        for order in range(1, min(_ORDERS[-1], len(tokens)) + 1):
            codes = (codes[1:] + tokens[: len(codes) - 1] + np.uint32(1)) * np.uint32(_MULTIPLIER)
            if order in _ORDERS:
                ends[codes >> self._shift] = np.arange(start + order, end + 1)


def _kind(matched: int) -> int:
    return min(matched, _LONG_MATCH).bit_length()
