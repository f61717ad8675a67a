"""Biases and bans that depend on a sequence's tokens so far, as generation_config.json can ask for them."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from splitfire.v1.sampling_pb2 import Sampling

# What a ban takes from a logit. It is beyond any penalised logit's reach, but finite: where a grammar allows only
# banned tokens, the likeliest of them is still chosen.
BAN = -float(1 << 15)


@dataclass(frozen=True)
class TokenRules:
    """The message of this name in sampling.proto describes the fields."""

    min_tokens: int = 0
    stop_token_ids: Sequence[int] = ()
    begin_suppress_token_ids: Sequence[int] = ()
    no_repeat_ngram_size: int = 0
    sequence_biases: Mapping[tuple[int, ...], float] = field(default_factory=dict)

    def token_ids(self) -> list[int]:
        """Lists the tokens whose logits the rules name."""
        ends = [token_id for sequence in self.sequence_biases for token_id in sequence[-1:]]
        return [*self.stop_token_ids, *self.begin_suppress_token_ids, *ends]

    def is_valid(self) -> bool:
        biases = self.sequence_biases
        return self.no_repeat_ngram_size >= 0 and all(biases) and not any(map(math.isnan, biases.values()))


def read_token_rules(sampling: Sampling) -> TokenRules | None:
    if not sampling.HasField("token_rules"):
        return None
    rules = sampling.token_rules
    return TokenRules(
        rules.min_tokens,
        tuple(sampling.stop_token_ids),
        tuple(rules.begin_suppress_token_ids),
        rules.no_repeat_ngram_size,
        {tuple(each.token_ids): each.bias for each in rules.sequence_biases},
    )


class RuleState:
    """Applies the rules to one sequence, at a cost for each token that does not grow with the sequence."""

    def __init__(self, rules: TokenRules, prompt: Sequence[int]) -> None:
        self._rules = rules
        self._prompt_tokens = len(prompt)
        self._token_ids: list[int] = []
        self._followers: dict[tuple[int, ...], set[int]] = defaultdict(set)  # of each n-gram's first n - 1 tokens
        self._biases: dict[tuple[int, ...], dict[int, float]] = defaultdict(dict)  # by the tokens that come before
        for sequence, bias in rules.sequence_biases.items():
            self._biases[sequence[:-1]][sequence[-1]] = min(max(bias, BAN), -BAN)
        self._lengths = sorted(set(map(len, self._biases)))
        self._reach = max(1, rules.no_repeat_ngram_size, *self._lengths)
        for token_id in prompt:
            self.accept(token_id)

    def accept(self, token_id: int) -> None:
        self._token_ids.append(token_id)
        if 0 < (size := self._rules.no_repeat_ngram_size) <= len(self._token_ids):
            self._followers[tuple(self._token_ids[-size:-1])].add(token_id)

    def shifts(self, draft: Sequence[int]) -> dict[int, float]:
        """Returns what to add to logits, by token, at the position after `draft`."""
        rules, tail = self._rules, (*self._token_ids[-self._reach :], *draft)
        shifts: dict[int, float] = defaultdict(float)
        for length in self._lengths:
            if length <= len(tail):
                for token_id, bias in self._biases.get(tail[len(tail) - length :], {}).items():
                    shifts[token_id] += bias
        generated = len(self._token_ids) + len(draft) - self._prompt_tokens
        banned = set(rules.stop_token_ids if generated < rules.min_tokens else ())
        banned.update(() if generated else rules.begin_suppress_token_ids)
        if 0 <= (length := rules.no_repeat_ngram_size - 1) <= len(tail):
            before = tail[len(tail) - length :]
            banned.update(self._followers.get(before, ()))
            drafted = range(max(len(tail) - len(draft), length), len(tail))
            banned.update(tail[at] for at in drafted if tail[at - length : at] == before)
        return shifts | dict.fromkeys(banned, BAN)
