"""Turns a job's settings and tokens into the draw for its next token.

A draw depends on nothing else, so a job that moves to another worker goes on with the same text.
"""

import math
import struct
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from xxhash import xxh3_64_intdigest

from splitfire.engine.token_rules import BAN, RuleState, TokenRules
from splitfire.errors import RequestError
from splitfire.kernels.sampling import MAX_TOP_LOGPROBS, Draw, LogitEdits, TokenMask

MIN_TEMPERATURE = 1e-5
# Factors are kept within this of 1. Beyond it they would change no choice, and only overflow a float32.
MAX_FACTOR = 1e10
UNIFORM_BITS = 24  # what a float32 holds exactly: one more, and a number could round up to 1


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)  # -inf bans a token
    seed: int = 0
    logprobs: int | None = None
    rules: TokenRules | None = None

    def check(self) -> None:
        """Raises RequestError. Each comparison is false for NaN."""
        for name, valid, expected in (
            ("temperature", 0 <= self.temperature <= sys.float_info.max, "finite and at least 0"),
            ("top_p", 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("top_k", self.top_k >= -1, "at least -1"),
            ("min_p", 0 <= self.min_p <= 1, "from 0 to 1"),
            ("presence_penalty", -2 <= self.presence_penalty <= 2, "from -2 to 2"),
            ("frequency_penalty", -2 <= self.frequency_penalty <= 2, "from -2 to 2"),
            ("repetition_penalty", 0 < self.repetition_penalty <= sys.float_info.max, "finite and above 0"),
            (
                "logit_bias",
                all(abs(bias) <= 100 for bias in set(self.logit_bias.values()) - {-math.inf}),
                "from -100 to 100",
            ),
            ("token_rules", not self.rules or self.rules.is_valid(), "free of empty sequences, NaN and negative sizes"),
            ("seed", -(1 << 63) <= self.seed < 1 << 63, "a signed 64-bit integer"),
            ("logprobs", 0 <= (self.logprobs or 0) <= MAX_TOP_LOGPROBS, f"from 0 to {MAX_TOP_LOGPROBS}"),
        ):
            if not valid:
                raise RequestError(f"{name} must be {expected}", field=name)


def uniform(seed: int, position: int) -> float:
    """A random number in [0, 1), with no state to carry from one token or worker to the next."""
    return (xxh3_64_intdigest(struct.pack("<qq", seed, position)) >> (64 - UNIFORM_BITS)) / (1 << UNIFORM_BITS)


class Sampler:
    def __init__(self, params: SamplingParams, token_ids: list[int], prompt_tokens: int, vocab_size: int) -> None:
        self._params = params
        self._greedy = params.temperature < MIN_TEMPERATURE or params.top_k == 1
        self._greedy_draw = Draw(top_logprobs=params.logprobs)
        self._temperature = min(params.temperature, MAX_FACTOR)
        self._top_k = params.top_k if 0 < params.top_k < vocab_size else 0
        self._top_p = max(params.top_p, 1 / MAX_FACTOR)
        self._position = prompt_tokens
        penalises = params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
        self._edits = _Edits(params, token_ids[:prompt_tokens]) if penalises or params.logit_bias else None
        self._rules = RuleState(params.rules, token_ids[:prompt_tokens]) if params.rules else None
        for token_id in token_ids[prompt_tokens:]:
            self.accept(token_id)

    def accept(self, token_id: int) -> None:
        """Takes note of the reply's next token."""
        self._position += 1
        if self._edits:
            self._edits.count(token_id)
        if self._rules:
            self._rules.accept(token_id)

    def draw(self, allowed: TokenMask | None = None, draft: Sequence[int] = ()) -> Draw:
        """What it would be once `draft` had been accepted. Valid until the next `accept`."""
        params = self._params
        edits = self._edits.view(draft) if self._edits else None
        if self._rules and (shifts := self._rules.shifts(draft)):
            edits = _shifted(edits, shifts)
        if self._greedy:
            if edits is None and allowed is None:
                return self._greedy_draw
            return Draw(top_logprobs=params.logprobs, edits=edits, allowed=allowed)
        number = uniform(params.seed, self._position + len(draft))
        return Draw(self._temperature, self._top_k, self._top_p, params.min_p, number, params.logprobs, edits, allowed)


def _shifted(edits: LogitEdits | None, shifts: Mapping[int, float]) -> LogitEdits:
    """Returns `edits` with more shifts added, and still one row for each token."""
    token_ids = np.fromiter(shifts, np.int32)
    all_ids = np.union1d(edits.token_ids, token_ids) if edits else np.sort(token_ids)
    merged = LogitEdits(all_ids, np.ones(len(all_ids), np.float32), np.zeros(len(all_ids), np.float32))
    if edits:
        rows = np.searchsorted(all_ids, edits.token_ids)
        merged.penalties[rows], merged.shifts[rows] = edits.penalties, edits.shifts
    merged.shifts[np.searchsorted(all_ids, token_ids)] += np.fromiter(shifts.values(), np.float32)
    return merged


class _Edits:
    """One row for each token that has a bias or a penalty. A new token of the reply changes one row."""

    def __init__(self, params: SamplingParams, prompt: list[int]) -> None:
        self._params = params
        self._penalty = min(max(params.repetition_penalty, 1 / MAX_FACTOR), MAX_FACTOR)
        self._in_reply: Counter[int] = Counter()
        penalised = set(prompt) if self._penalty != 1 else set()
        token_ids = sorted(penalised.union(params.logit_bias))
        self._rows = {token_id: row for row, token_id in enumerate(token_ids)}
        self._token_ids = np.array(token_ids, np.int32)
        self._penalties = np.array([self._penalty if token in penalised else 1 for token in token_ids], np.float32)
        self._shifts = np.array([max(params.logit_bias.get(token, 0), BAN) for token in token_ids], np.float32)

    def count(self, token_id: int) -> None:
        row = self._rows.setdefault(token_id, len(self._rows))
        if row == len(self._token_ids):
            capacity = 2 * row + 16
            self._token_ids = np.resize(self._token_ids, capacity)
            self._penalties = np.resize(self._penalties, capacity)
            self._shifts = np.resize(self._shifts, capacity)
        self._in_reply[token_id] += 1
        self._token_ids[row] = token_id
        self._penalties[row] = self._penalty
        self._shifts[row] = self._shift(token_id, self._in_reply[token_id])

    def view(self, draft: Sequence[int]) -> LogitEdits | None:
        rows = len(self._rows)
        edits = LogitEdits(self._token_ids[:rows], self._penalties[:rows], self._shifts[:rows])
        if not draft:
            return edits if rows else None
        counts = Counter(draft)
        added = [token_id for token_id in counts if token_id not in self._rows]
        token_ids = np.concatenate((edits.token_ids, np.array(added, np.int32)))
        penalties, shifts = np.resize(edits.penalties, len(token_ids)), np.resize(edits.shifts, len(token_ids))
        for token_id, count in counts.items():
            row = self._rows[token_id] if token_id in self._rows else rows + added.index(token_id)
            penalties[row], shifts[row] = self._penalty, self._shift(token_id, self._in_reply[token_id] + count)
        return LogitEdits(token_ids, penalties, shifts)

    def _shift(self, token_id: int, count: int) -> float:
        params = self._params
        return max(params.logit_bias.get(token_id, 0), BAN) - (
            params.presence_penalty + params.frequency_penalty * count
        )
