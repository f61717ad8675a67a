"""Biases and bans that depend on a sequence's tokens so far, as a request or generation_config.json asks for them."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from splitfire.v1.sampling_pb2 import Sampling

# What a ban takes from a logit. It is beyond any penalised logit's reach, but finite: where a grammar allows only
# banned tokens, the likeliest of them is still chosen.
BAN = -float(1 << 15)
# What forcing a token adds to its logit. It outweighs a ban, and a grammar can still rule the token out.
FORCE = -2 * BAN
_NOT_OPENED, _CLOSED = -1, -2


class ReasoningBudget(NamedTuple):
    """The message of this name in sampling.proto describes the fields."""

    max_tokens: int
    opening_token_id: int | None
    closing_token_id: int


@dataclass(frozen=True)
class TokenRules:
    """The message of this name in sampling.proto describes the fields."""

    min_tokens: int = 0
    stop_token_ids: Sequence[int] = ()
    begin_suppress_token_ids: Sequence[int] = ()
    no_repeat_ngram_size: int = 0
    sequence_biases: Mapping[tuple[int, ...], float] = field(default_factory=dict)
    completion_biases: Mapping[tuple[int, ...], float] = field(default_factory=dict)  # those with completion_only
    reasoning_budget: ReasoningBudget | None = None

    def token_ids(self) -> list[int]:
        """Lists the tokens whose logits the rules name."""
        ends = [token_id for sequence in (*self.sequence_biases, *self.completion_biases) for token_id in sequence[-1:]]
        forced = [self.reasoning_budget.closing_token_id] if self.reasoning_budget else []
        return [*self.stop_token_ids, *self.begin_suppress_token_ids, *ends, *forced]

    def is_valid(self) -> bool:
        biases = [*self.sequence_biases.items(), *self.completion_biases.items()]
        return self.no_repeat_ngram_size >= 0 and all(sequence and not math.isnan(bias) for sequence, bias in biases)


def read_token_rules(sampling: Sampling) -> TokenRules | None:
    """Returns None if no rule can change a logit, which keeps the sequence on the scheduler's fast path."""
    if not sampling.HasField("token_rules"):
        return None
    message, budget = sampling.token_rules, None
    if message.HasField("reasoning_budget"):
        asked = message.reasoning_budget
        opening = asked.opening_token_id if asked.HasField("opening_token_id") else None
        budget = ReasoningBudget(asked.max_tokens, opening, asked.closing_token_id)
    stop_token_ids = tuple(sampling.stop_token_ids) if message.min_tokens else ()
    rules = TokenRules(
        message.min_tokens if stop_token_ids else 0,
        stop_token_ids,
        tuple(message.begin_suppress_token_ids),
        message.no_repeat_ngram_size,
        {tuple(each.token_ids): each.bias for each in message.sequence_biases if not each.completion_only},
        {tuple(each.token_ids): each.bias for each in message.sequence_biases if each.completion_only},
        budget,
    )
    return None if rules == TokenRules() else rules


class RuleState:
    """Applies the rules to one sequence, at a cost for each token that does not grow with the sequence."""

    def __init__(self, rules: TokenRules, prompt: Sequence[int]) -> None:
        self._rules = rules
        self._biases = _SequenceBiases(rules.sequence_biases)
        self._completion_biases = _SequenceBiases(rules.completion_biases)
        self._reach = max(1, rules.no_repeat_ngram_size, *self._biases.lengths, *self._completion_biases.lengths)
        self._followers: dict[tuple[int, ...], set[int]] = defaultdict(set)  # of each n-gram's first n - 1 tokens
        self._token_ids: list[int] = []
        for token_id in prompt if rules.no_repeat_ngram_size else prompt[-self._reach :]:
            self._append(token_id)
        self._generated = 0
        budget = rules.reasoning_budget
        self._reasoning_tokens = 0 if budget and budget.opening_token_id is None else _NOT_OPENED

    def accept(self, token_id: int) -> None:
        """Takes note of the completion's next token."""
        self._append(token_id)
        self._generated += 1
        if budget := self._rules.reasoning_budget:
            self._reasoning_tokens = _count_reasoning(budget, self._reasoning_tokens, (token_id,))

    def shifts(self, draft: Sequence[int]) -> dict[int, float]:
        """Returns what to add to logits, by token, at the position after `draft`."""
        rules, tail = self._rules, (*self._token_ids[-self._reach :], *draft)
        generated = self._generated + len(draft)
        shifts: dict[int, float] = defaultdict(float)
        self._biases.add_to(shifts, tail)
        self._completion_biases.add_to(shifts, tail[max(len(tail) - generated, 0) :])
        banned = set(rules.stop_token_ids if generated < rules.min_tokens else ())
        banned.update(() if generated else rules.begin_suppress_token_ids)
        if 0 <= (length := rules.no_repeat_ngram_size - 1) <= len(tail):
            before = tail[len(tail) - length :]
            banned.update(self._followers.get(before, ()))
            drafted = range(max(len(tail) - len(draft), length), len(tail))
            banned.update(tail[at] for at in drafted if tail[at - length : at] == before)
        shifts |= dict.fromkeys(banned, BAN)
        budget = rules.reasoning_budget
        if budget and _count_reasoning(budget, self._reasoning_tokens, draft) >= max(budget.max_tokens, 0):
            shifts[budget.closing_token_id] = FORCE
        return shifts

    def _append(self, token_id: int) -> None:
        self._token_ids.append(token_id)
        if 0 < (size := self._rules.no_repeat_ngram_size) <= len(self._token_ids):
            self._followers[tuple(self._token_ids[-size:-1])].add(token_id)


class _SequenceBiases:
    """Sequence biases, indexed by the tokens that come before the biased one."""

    def __init__(self, biases: Mapping[tuple[int, ...], float]) -> None:
        self._by_prefix: dict[tuple[int, ...], dict[int, float]] = defaultdict(dict)
        for sequence, bias in biases.items():
            self._by_prefix[sequence[:-1]][sequence[-1]] = min(max(bias, BAN), -BAN)
        self.lengths = sorted(set(map(len, self._by_prefix)))

    def add_to(self, shifts: dict[int, float], tail: tuple[int, ...]) -> None:
        """Adds the biases that apply after the tokens of `tail`."""
        for length in self.lengths:
            if length <= len(tail):
                for token_id, bias in self._by_prefix.get(tail[len(tail) - length :], {}).items():
                    shifts[token_id] += bias


def _count_reasoning(budget: ReasoningBudget, count: int, token_ids: Sequence[int]) -> int:
    """Returns the count of reasoning tokens after some more tokens, or else _NOT_OPENED or _CLOSED."""
    for token_id in token_ids:
        if count >= 0:
            count = _CLOSED if token_id == budget.closing_token_id else count + 1
        elif count == _NOT_OPENED and token_id == budget.opening_token_id:
            count = 0
    return count
