"""What lets a rank hold only a part of the vocabulary, of the layers or of a page."""

import numpy as np
import pytest

from splitfire.kernels.shapes import MatrixShape
from splitfire.kv.spec import KvShape
from support.native import each_back_end, on_host, open_back_end, rows_of


@each_back_end
def test_a_part_of_the_embedding_gives_zeros_for_other_tokens(back_end):
    kernels, shape = open_back_end(back_end), MatrixShape(40, 9)
    table, out = np.arange(1, 361, dtype=np.float32).reshape(40, 9), rows_of(kernels, np.full((4, 9), np.nan))
    kernels.embed(kernels.matrix(kernels.encode([table], shape), shape), np.int32([99, 100, 139, 140]), out, 100, 12)
    np.testing.assert_array_equal(
        on_host(out.data[:, 0]), 12 * np.stack((np.zeros(9), table[0], table[39], np.zeros(9)))
    )


@each_back_end
def test_add_rounds_as_the_add_of_a_norm_does(back_end):
    kernels, (x, delta) = open_back_end(back_end), np.random.default_rng(0).normal(size=(2, 11, 75)).astype(np.float32)
    alone, fused, progress = rows_of(kernels, x), rows_of(kernels, x), kernels.progress()
    kernels.add(alone, rows_of(kernels, delta), 0.22)
    on_host(alone.data)  # waits for a GPU
    assert kernels.progress() > progress
    kernels.norm(fused, None, 1e-5, rows_of(kernels, x), rows_of(kernels, delta), 0.22)
    for result in (alone, fused):
        np.testing.assert_array_equal(on_host(result.data[:, 0]), x + delta * np.float32(0.22))


@pytest.mark.parametrize("back_end", ["reference", "portable", "triton"])
@pytest.mark.parametrize("shape", [KvShape(3, 2, 8, 8, False), KvShape(6, 1, 40, 32, True)])
def test_a_short_block_moves_only_the_first_heads_of_a_page(back_end, shape):
    kernels = open_back_end(back_end)
    cache, size = kernels.kv_cache(shape, 2), (2, 6, 5 * shape.stored_dim * kernels.kv_value_bytes)
    old, new = np.random.default_rng(0).integers(64, size=size, dtype=np.uint8)
    kernels.copier(cache).import_page(1, 5, old)
    kernels.copier(cache).import_page(1, 5, new[:4])
    out = np.full_like(old, 255)
    kernels.copier(cache).export_page(1, 5, out[:5])
    np.testing.assert_array_equal(out, np.vstack((new[:4], old[4:5], np.full_like(old[:1], 255))))
