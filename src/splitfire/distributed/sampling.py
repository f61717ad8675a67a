"""Picks tokens from logits whose columns are spread over a stage's ranks.

A greedy or scored row is merged from each rank's best candidates, so only a sampled row's logits ever move. Which way
a row goes depends on its own draw alone, and so its bits do not depend on the batch.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from splitfire.distributed.communicators import StagePeers
from splitfire.kernels.batch import Rows, RowSet
from splitfire.kernels.interface import Kernels
from splitfire.kernels.sampling import Draw, Drawn, LogitEdits
from splitfire.models.shard import Shard
from splitfire.planning.memory import GATHERED_ROWS

_HEAD = 4  # a candidate is its token, logit, log-probability and log-sum-exp, then pairs for the likeliest tokens


class SpreadSampler:
    def __init__(self, shard: Shard, kernels: Kernels, peers: StagePeers, logits: Rows) -> None:
        self._kernels, self._peers, self._logits = kernels, peers, logits
        self._columns = [replace(shard, rank=rank).tokens for rank in range(peers.size)]
        self._own = shard.tokens
        if peers.rank == 0:
            rows = min(logits.row_set.capacity, GATHERED_ROWS)
            row_set: RowSet = replace(logits.row_set, count=np.zeros(1, np.int32))
            self._whole = Rows(kernels.zeros(rows, shard.spec.vocab_size), row_set)

    def sample(self, draws: Sequence[Draw]) -> list[Drawn]:
        """All ranks call it, and only the first gets the tokens, once the others have finished the step."""
        drawn: dict[int, Drawn] = {}
        sampled = [row for row, draw in enumerate(draws) if draw.temperature]
        for start in range(0, len(sampled), GATHERED_ROWS):
            rows = sampled[start : start + GATHERED_ROWS]
            drawn.update(zip(rows, self._sample_whole(rows, [draws[row] for row in rows]), strict=False))
        # Even with no greedy row: the step is not over until every rank has written its KV.
        everyone = self._gather(self._candidates(draws, any_greedy=len(sampled) < len(draws)))
        if everyone is None:
            return []
        by_row = everyone.swapaxes(0, 1).tolist()
        return [drawn.get(row) or _merge(by_row[row], draw) for row, draw in enumerate(draws)]

    def _sample_whole(self, rows: list[int], draws: list[Draw]) -> list[Drawn]:
        own = np.zeros((len(rows), max(map(len, self._columns))), np.float32)
        own[:, : len(self._own)] = np.asarray(self._logits.data)[rows, 0]
        if (everyone := self._gather(own)) is None:
            return []
        whole = np.asarray(self._whole.data)[: len(rows), 0]
        for part, columns in zip(everyone, self._columns, strict=True):
            whole[:, columns.start : columns.stop] = part[:, : len(columns)]
        self._whole.row_set.count[0] = len(rows)
        return self._kernels.sample(self._whole, draws)

    def _candidates(self, draws: Sequence[Draw], any_greedy: bool) -> np.typing.NDArray[np.float64]:
        most_top = max((_merged_top(draw) or 0 for draw in draws), default=0)
        candidates, first = np.full((max(len(draws), 1), _HEAD + 2 * most_top), -np.inf), self._own.start
        if any_greedy:
            parts = [None if draw.temperature else self._own_part(draw) for draw in draws]
            # A rank that cannot win a row still owes its share of the log-probabilities.
            own_draws = [part or Draw(top_logprobs=_merged_top(draw)) for part, draw in zip(parts, draws, strict=True)]
            for row, best in enumerate(self._kernels.sample(self._logits, own_draws)):
                logit = best.logit if parts[row] else -math.inf
                values = [best.token_id + first if best.token_id >= 0 else -1, logit, best.logprob, best.log_sum_exp]
                for token_id, logprob in zip(best.top_token_ids, best.top_logprobs, strict=True):
                    values += (token_id + first, logprob)
                candidates[row, : len(values)] = values
        return candidates

    def _own_part(self, draw: Draw) -> Draw | None:
        """None if the draw can choose none of this rank's tokens."""
        if (scored := draw.scored_token) is not None:
            return replace(draw, scored_token=scored - self._own.start) if scored in self._own else None
        if draw.allowed is not None:
            bits = np.unpackbits(draw.allowed.view(np.uint8), bitorder="little")[self._own.start : self._own.stop]
            if not bits.any():
                return None
            words = np.packbits(np.pad(bits, (0, -len(bits) % 32)), bitorder="little").view(np.uint32)
            draw = replace(draw, allowed=words)
        if (edits := draw.edits) is None:
            return draw
        own = (edits.token_ids >= self._own.start) & (edits.token_ids < self._own.stop)
        part = LogitEdits(edits.token_ids[own] - np.int32(self._own.start), edits.penalties[own], edits.shifts[own])
        return replace(draw, edits=part if own.any() else None)

    def _gather(self, own: np.typing.NDArray[np.floating]) -> np.typing.NDArray[np.floating] | None:
        everyone = None if self._peers.rank else np.empty((self._peers.size, *own.shape), own.dtype)
        self._peers.gather(own, everyone)
        return everyone


def _merged_top(draw: Draw) -> int | None:
    return None if draw.temperature else draw.top_logprobs


def _merge(candidates: list[list[float]], draw: Draw) -> Drawn:
    """Of equals, `max` takes the first, which has the lowest id."""
    if any(candidate[0] < 0 for candidate in candidates):
        return Drawn(-1)
    token_id, _, logprob, own_total = max(candidates, key=lambda candidate: candidate[1])[:_HEAD]
    if draw.top_logprobs is None:
        return Drawn(int(token_id))
    largest = max(candidate[3] for candidate in candidates)
    total = largest + math.log(math.fsum(math.exp(candidate[3] - largest) for candidate in candidates))
    top = sorted(
        (-(top_logprob + (candidate[3] - total)), int(top_id))
        for candidate in candidates
        for top_id, top_logprob in zip(candidate[_HEAD::2], candidate[_HEAD + 1 :: 2], strict=True)
        if top_id >= 0
    )[: draw.top_logprobs]
    top_ids, top_logprobs = tuple(top_id for _, top_id in top), tuple(-cost for cost, _ in top)
    return Drawn(int(token_id), logprob + (own_total - total), top_ids, top_logprobs)
