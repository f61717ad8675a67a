"""The native sampler, which binds src/sampler.cpp."""

import ctypes
from collections.abc import Callable

import numpy as np

from splitfire.kernels.batch import Batch, Rows
from splitfire.kernels.cpu import abi
from splitfire.kernels.cpu.views import address, rows_of
from splitfire.kernels.sampler import SAMPLED_TOKEN, SamplerOutput, SamplingMetadata


class NativeSampler:
    """Samples a step in one foreign call.

    Asking numpy for an array's address costs more than the call does. So the addresses that last are kept, and the
    small arrays that are new in each step travel as Python's own buffers.
    """

    def __init__(self, engine: int, slots: int) -> None:
        self._engine, self._library = engine, abi.library()
        self._last_tokens = np.zeros(slots, np.int32)
        self._last_tokens_at = address(self._last_tokens)
        self._logits: Rows | None = None  # the buffer that `_native_logits` describes
        self._native_logits = ctypes.byref(abi.Rows())

    def fill_placeholders(self, batch: Batch) -> None:
        arrays = (batch.token_ids, batch.tokens.count, batch.tokens.sequences)
        self._library.sf_fill_placeholders(self._engine, *map(address, arrays), self._last_tokens_at)

    def sample(self, logits: Rows, metadata: SamplingMetadata) -> Callable[[], SamplerOutput]:
        metadata.check(logits)
        if logits is not self._logits:
            self._logits, self._native_logits = logits, ctypes.byref(rows_of(logits))
        rows, edits, masks = metadata.rows, metadata.edits, metadata.masks
        memory = bytearray(len(rows) * SAMPLED_TOKEN.itemsize)
        self._library.sf_sample(
            self._engine,
            self._native_logits,
            rows.tobytes(),
            address(edits) if len(edits) else None,
            address(masks) if len(masks) else None,
            self._last_tokens_at,
            ctypes.byref(ctypes.c_char.from_buffer(memory)) if memory else None,
        )
        output = np.frombuffer(memory, SAMPLED_TOKEN)
        return lambda: output
