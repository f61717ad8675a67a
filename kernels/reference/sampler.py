"""The reference sampler, which defines how a token is picked."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from splitfire.kernels.batch import Batch, Rows
from splitfire.kernels.sampler import (
    PLACEHOLDER,
    SAMPLED_TOKEN,
    LogitEdits,
    SamplerOutput,
    SamplingMetadata,
    TokenMask,
)


class ReferenceSampler:
    def __init__(self, slots: int) -> None:
        self._last_tokens = np.zeros(slots, np.int32)

    def fill_placeholders(self, batch: Batch) -> None:
        rows = np.flatnonzero(batch.token_ids[: batch.tokens.count[0]] == PLACEHOLDER)
        batch.token_ids[rows] = self._last_tokens[batch.tokens.sequences[rows]]

    def sample(self, logits: Rows, metadata: SamplingMetadata) -> Callable[[], SamplerOutput]:
        metadata.check(logits)
        output = np.zeros(len(metadata.rows), SAMPLED_TOKEN)
        for raw, row, sampled in zip(logits.data[:, 0], metadata.rows, output, strict=False):
            if not raw.isfinite().all():
                sampled["token_id"] = -1
                continue
            edited = _edited(raw, metadata.edits[row["first_edit"] : row["end_edit"]])
            masked = edited if row["mask"] < 0 else _masked(edited, metadata.masks[row["mask"]])
            sampled["token_id"] = token_id = _pick(masked, row) if row["scored_token"] < 0 else row["scored_token"]
            if (count := int(row["top_logprobs"])) >= 0:
                logprobs, top = raw.log_softmax(-1), raw.argsort(descending=True, stable=True)[:count]
                sampled["logprob"] = float(logprobs[int(token_id)])
                sampled["top_token_ids"][:count], sampled["top_logprobs"][:count] = top.tolist(), logprobs[top].tolist()
        self._last_tokens[metadata.rows["slot"]] = output["token_id"].clip(0)
        return lambda: output


def _edited(logits: Tensor, edits: LogitEdits) -> Tensor:
    token_ids, penalties, shifts = (torch.tensor(edits[name].copy()) for name in ("token_id", "penalty", "shift"))
    old = logits[token_ids.long()]
    new = torch.where(old > 0, old / penalties, old * penalties) + shifts
    return logits.scatter(0, token_ids.long(), new.nan_to_num())


def _masked(logits: Tensor, mask: TokenMask) -> Tensor:
    allowed = np.unpackbits(mask.view(np.uint8), count=len(logits), bitorder="little")
    return logits.masked_fill(torch.tensor(allowed == 0), -torch.inf)


def _pick(logits: Tensor, row: np.void) -> int:
    temperature, top_p, min_p, uniform = (float(row[name]) for name in ("temperature", "top_p", "min_p", "uniform"))
    if temperature == 0:
        return int(logits.argmax())
    weights = ((logits - logits.max()) / temperature).exp().double()
    ranked = weights.sort(descending=True).values[: int(row["top_k"]) or None]
    ranked = ranked[ranked.cumsum(0) - ranked < top_p * ranked.sum()] if top_p < 1 else ranked
    running = (weights * (weights >= max(float(ranked[-1]), min_p))).cumsum(0)
    return int(torch.searchsorted(running, uniform * running[-1], right=True))
