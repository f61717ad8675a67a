"""The native sampler."""

from collections.abc import Callable
from ctypes import c_bool, c_void_p

import numpy as np

from splitfire.kernels.batch import Batch, Rows
from splitfire.kernels.cpu import abi
from splitfire.kernels.cpu.views import address, rows_of
from splitfire.kernels.sampler import SAMPLED_TOKEN, SamplerOutput, SamplingMetadata


class NativeSampler:
    def __init__(self, engine: int, slots: int) -> None:
        self._engine, self._last_tokens = engine, np.zeros(slots, np.int32)
        self._fill = abi.declare(abi.library(), "fill_placeholders", c_bool, *[c_void_p] * 5)
        self._sample = abi.declare(abi.library(), "sample_rows", c_bool, c_void_p, abi.Rows, *[c_void_p] * 7)

    def fill_placeholders(self, batch: Batch) -> None:
        arrays = (batch.token_ids, batch.tokens.count, batch.tokens.sequences, self._last_tokens)
        self._fill(self._engine, *map(address, arrays))

    def sample(self, logits: Rows, metadata: SamplingMetadata) -> Callable[[], SamplerOutput]:
        metadata.check(logits)
        output = np.empty(len(metadata.rows), SAMPLED_TOKEN)
        edits = [metadata.edits[name].copy() for name in ("token_id", "penalty", "shift")]
        arrays = (metadata.rows, *edits, metadata.masks, self._last_tokens, output)
        self._sample(self._engine, rows_of(logits), *map(address, arrays))
        return lambda: output
