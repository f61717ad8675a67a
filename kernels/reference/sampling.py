"""Picks one token from one row of logits."""

import numpy as np
import torch
from torch import Tensor

from splitfire.kernels.sampling import Draw, Drawn


def draw_token(logits: Tensor, draw: Draw) -> Drawn:
    if not logits.isfinite().all():
        return Drawn(-1)
    edited = _edited(logits, draw)
    token_id = _pick(_masked(edited, draw), draw) if draw.scored_token is None else draw.scored_token
    logit = float(edited[token_id])
    if draw.top_logprobs is None:
        return Drawn(token_id, logit=logit)
    logprobs = logits.log_softmax(-1)
    top = logits.argsort(descending=True, stable=True)[: draw.top_logprobs]
    likeliest = (tuple(top.tolist()), tuple(logprobs[top].tolist()))
    return Drawn(token_id, float(logprobs[token_id]), *likeliest, logit, float(logits.logsumexp(-1)))


def _edited(logits: Tensor, draw: Draw) -> Tensor:
    if draw.edits is None:
        return logits
    token_ids, penalties = torch.tensor(draw.edits.token_ids).long(), torch.tensor(draw.edits.penalties)
    old = logits[token_ids]
    new = torch.where(old > 0, old / penalties, old * penalties) + torch.tensor(draw.edits.shifts)
    return logits.scatter(0, token_ids, new.nan_to_num())


def _masked(logits: Tensor, draw: Draw) -> Tensor:
    if draw.allowed is None:
        return logits
    allowed = np.unpackbits(draw.allowed.view(np.uint8), count=len(logits), bitorder="little")
    return logits.masked_fill(torch.tensor(allowed == 0, device=logits.device), -torch.inf)


def _pick(logits: Tensor, draw: Draw) -> int:
    if draw.temperature == 0:
        return int(logits.argmax())
    weights = ((logits - logits.max()) / draw.temperature).exp().double()
    ranked = weights.sort(descending=True).values[: draw.top_k or None]
    ranked = ranked[ranked.cumsum(0) - ranked < draw.top_p * ranked.sum()] if draw.top_p < 1 else ranked
    running = (weights * (weights >= max(float(ranked[-1]), draw.min_p))).cumsum(0)
    return int(torch.searchsorted(running, draw.uniform * running[-1], right=True))
