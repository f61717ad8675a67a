"""Stored blocks outlast a release and cross between back ends, so their layout is no kernel's to choose."""

import numpy as np
import pytest

from splitfire.kernels.batch import Batch, Rows
from splitfire.kv.spec import KvShape
from support.native import each_back_end, open_back_end

TOKENS = 19


@each_back_end
@pytest.mark.parametrize("shape", [KvShape(2, 3, 18, 18, False), KvShape(2, 1, 26, 18, True)])
def test_a_unit_is_each_tokens_key_and_then_its_value(back_end, shape):
    kernels, batch = open_back_end(back_end), Batch(TOKENS, 1, 1, 1)
    cache, size = kernels.kv_cache(shape, 1), (shape.layers, shape.heads, TOKENS, shape.stored_dim)
    stored = np.random.default_rng(0).integers(256, size=size).astype(np.float32)  # exact in bf16
    batch.tokens.positions[:], batch.tokens.count[0] = np.arange(TOKENS), TOKENS

    def rows(by_head):
        buffer = Rows(kernels.zeros(TOKENS, by_head[:, 0].size), batch.tokens).heads(shape.heads)
        buffer.data[:] = kernels.constant(by_head.transpose(1, 0, 2).copy())
        return buffer

    for number, layer in enumerate(stored):
        values = layer[..., : shape.value_dim] if shape.values_in_keys else layer[..., shape.key_dim :]
        kernels.write_kv(cache, number, rows(layer[..., : shape.key_dim]), rows(values))
    block = np.zeros((shape.layers * shape.heads, stored[0, 0].size * kernels.kv_value_bytes), np.uint8)
    kernels.copier(cache).export_page(0, TOKENS, block)
    expected = stored if kernels.kv_value_bytes == 4 else (stored.view(np.uint32) >> 16).astype("<u2")
    assert block.tobytes() == expected.tobytes(), "another layout needs new numerics"
