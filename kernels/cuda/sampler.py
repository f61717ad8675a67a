"""The Triton sampler. Nothing here makes the host wait, but for the function that `sample` returns."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from splitfire.kernels.batch import Batch, Rows
from splitfire.kernels.cuda.jit import sampler as kernels
from splitfire.kernels.cuda.launcher import Launcher
from splitfire.kernels.cuda.rowwise import block_for
from splitfire.kernels.cuda.step import Step
from splitfire.kernels.sampler import SAMPLED_TOKEN, SamplerOutput, SamplingMetadata

_MAX_BLOCK = 4096
_FILL_ROWS = 256


class TritonSampler:
    def __init__(self, launcher: Launcher, run: Callable[[Callable[[Step], None]], None], slots: int) -> None:
        """`run` makes an operation part of the forward pass that is being launched."""
        self._launcher, self._run = launcher, run
        self._last_tokens = torch.zeros(slots, dtype=torch.int32, device=launcher.device)

    def fill_placeholders(self, batch: Batch) -> None:
        def fill(step: Step) -> None:
            grid = (-(-step.bound(batch.tokens) // _FILL_ROWS),)
            arrays = (step.ints(batch.token_ids), step.ints(batch.tokens.sequences), self._last_tokens)
            step.launch(kernels.fill_placeholders, grid, *arrays, step.count(batch.tokens), ROWS=_FILL_ROWS)

        self._run(fill)

    def sample(self, logits: Rows, metadata: SamplingMetadata) -> Callable[[], SamplerOutput]:
        """Launches the kernel and the copy of its output. With no rows it still launches, and so compiles, it."""
        metadata.check(logits)
        launcher, rows, vocabulary = self._launcher, len(metadata.rows), logits.data.shape[2]
        launcher.enter()
        parts = [each.view(np.int32).reshape(-1) for each in (metadata.rows, metadata.edits, metadata.masks)]
        staging = launcher.staging(1 + sum(map(len, parts)), torch.int32)
        np.concatenate(parts, out=staging.numpy()[:-1])
        programs, block = max(rows, 1), min(max(block_for(vocabulary), 512), _MAX_BLOCK)
        results = torch.empty(programs * kernels.RESULT_WORDS.value, dtype=torch.int32, device=launcher.device)
        launcher(
            kernels.sample, (programs,), logits.data, logits.data.stride(0), vocabulary,
            staging.to(launcher.device, non_blocking=True), len(parts[0]) + len(parts[1]), results, self._last_tokens,
            rows, BLOCK=block, num_warps=16,
        )  # fmt: skip
        landing = launcher.staging(len(results), torch.int32)
        if not results.is_meta:
            landing.copy_(results, non_blocking=True)
        return partial(_await, launcher.mark(), landing, rows)


def _await(done: torch.cuda.Event | None, landing: Tensor, rows: int) -> SamplerOutput:
    if done:
        done.synchronize()
    return landing.numpy().view(SAMPLED_TOKEN)[:rows]
