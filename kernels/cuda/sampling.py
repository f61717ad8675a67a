"""Sends a step's draws to the device, and reads the tokens back."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from splitfire.kernels.batch import Integers, Rows
from splitfire.kernels.cuda.jit import sampling as kernels
from splitfire.kernels.cuda.launcher import Launcher
from splitfire.kernels.cuda.layout import ceil_div
from splitfire.kernels.cuda.rowwise import block_for
from splitfire.kernels.sampling import MAX_TOP_LOGPROBS, Draw, Drawn

_MAX_BLOCK = 4096


def launch_draws(launcher: Launcher, logits: Rows, draws: Sequence[Draw]) -> Tensor:
    """Without draws it still launches, and so compiles, the kernel."""
    if len(draws) != logits.row_set.count[0]:
        raise ValueError("each row of logits needs one draw")
    launcher.enter()
    vocabulary, programs = logits.data.shape[2], max(len(draws), 1)
    edit_ends = np.cumsum([0, *(len(draw.edits.token_ids) if draw.edits else 0 for draw in draws)]).tolist()
    draw_words = programs * kernels.DRAW_WORDS.value
    mask_start, mask_words = draw_words + 3 * edit_ends[-1], ceil_div(vocabulary, 32)
    staging = launcher.staging(mask_start + mask_words * sum(draw.allowed is not None for draw in draws), torch.int32)
    words = staging.numpy()
    settings, edits = words[:draw_words].reshape(programs, -1), words[draw_words:mask_start].reshape(-1, 3)
    for row, draw in enumerate(draws):
        top_count = -1 if draw.top_logprobs is None else min(draw.top_logprobs, vocabulary)
        settings[row, :4].view(np.float32)[:] = draw.temperature, draw.top_p, draw.min_p, draw.uniform
        top_k, scored = draw.top_k if draw.top_k < vocabulary else 0, draw.scored_token
        settings[row, 4:] = top_k, top_count, *edit_ends[row : row + 2], -1, -1 if scored is None else scored
        if draw.allowed is not None:
            words[mask_start : mask_start + mask_words] = draw.allowed[:mask_words].view(np.int32)
            settings[row, 8] = mask_start
            mask_start += mask_words
        if draw.edits:
            own = edits[edit_ends[row] : edit_ends[row + 1]].T
            own[0] = draw.edits.token_ids
            own[1], own[2] = draw.edits.penalties.view(np.int32), draw.edits.shifts.view(np.int32)

    sent = staging.to(launcher.device, non_blocking=True)
    results = torch.empty((programs, kernels.RESULT_WORDS.value), dtype=torch.int32, device=launcher.device)
    block = min(max(block_for(vocabulary), 512), _MAX_BLOCK)
    rows = (logits.data, logits.data.stride(0), vocabulary)
    launcher(kernels.sample, (programs,), *rows, sent, results, len(draws), BLOCK=block, num_warps=16)
    return results


def read_draws(results: Tensor, draws: Sequence[Draw], vocabulary: int) -> list[Drawn]:
    """The one place where a step waits for the device."""
    words: Integers = results.cpu().numpy()
    floats = words.view(np.float32)
    drawn = []
    for row, (draw, token, logit) in enumerate(zip(draws, words[:, 0].tolist(), floats[:, 1].tolist(), strict=False)):
        if token < 0:
            drawn.append(Drawn(token))
        elif draw.top_logprobs is None:
            drawn.append(Drawn(token, logit=logit))
        else:
            count = min(draw.top_logprobs, vocabulary)
            tokens, logprobs = words[row, 4:][:count].tolist(), floats[row, 4 + MAX_TOP_LOGPROBS :][:count].tolist()
            logprob, log_sum_exp = floats[row, 2:4].tolist()
            drawn.append(Drawn(token, logprob, tuple(tokens), tuple(logprobs), logit, log_sum_exp))
    return drawn
