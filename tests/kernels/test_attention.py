"""Paged attention, against PyTorch's own."""

import numpy as np
import pytest
import torch

from splitfire.kernels.batch import Batch, Rows
from splitfire.spec.keys import blocks_for
from splitfire.spec.model import KvShape, Window
from support.native import ROUNDING, each_back_end, each_own_back_end, interpreted, native, on_host, open_back_end

TOKENS = 1100


def attend(kernels, shape, queries, keys, values, window=None, stale=0.0, last=TOKENS):
    """Fills the pages with stale tokens first, then writes the real ones. Only the last queries run."""
    pages = blocks_for(TOKENS)
    cache, batch = kernels.kv_cache(shape, pages + 1), Batch(32 * pages, 1, 1, pages)
    batch.page_tables[0, 0] = np.random.default_rng(0).permutation(pages)

    def rows(tensor):
        buffer = Rows(kernels.zeros(32 * pages, tensor[0].numel()), batch.tokens).heads(tensor.shape[1])
        buffer.data[: len(tensor)] = kernels.constant(tensor.numpy())
        return buffer

    batch.tokens.positions[:] = np.arange(32 * pages)
    batch.tokens.count[0] = 32 * pages
    kernels.write_kv(cache, 0, *(rows(torch.full((32 * pages, *each.shape[1:]), stale)) for each in (keys, values)))
    batch.tokens.count[0] = TOKENS
    kernels.write_kv(cache, 0, rows(keys), rows(values))

    batch.tokens.count[0] = last
    batch.tokens.positions[:last] = np.arange(TOKENS - last, TOKENS)
    out = rows(torch.zeros(last, queries.shape[1], shape.value_width))
    if window:  # the pages before it now belong to someone else
        cache.data[pages] = 255 if isinstance(cache.data, np.ndarray) else float("nan")
        batch.page_tables[0, 0, : window.first_visible(TOKENS - last) // 32] = pages
    kernels.attend(cache, 0, rows(queries[-last:]), shape.key_width**-0.5, out, window)
    return on_host(out.data[:last])


def random_inputs(shape, heads):
    torch.manual_seed(0)
    sizes = ((heads, shape.key_width), (shape.heads, shape.key_width), (shape.heads, shape.value_width))
    queries, keys, values = (torch.randn(TOKENS, *size).bfloat16().float() for size in sizes)
    return 2 * queries, keys, keys[..., : shape.value_width] if shape.values_in_keys else values


@each_back_end
@pytest.mark.parametrize(
    ("shape", "heads", "window"),
    [
        (KvShape(1, 2, 64, 64, False), 6, None),
        (KvShape(1, 1, 18, 18, False), 1, Window(513, True)),
        (KvShape(1, 1, 128, 128, False), 5, Window(100, True)),
        (KvShape(1, 2, 18, 18, False), 2, Window(587, False)),
        (KvShape(1, 1, 32, 32, False), 3, Window(7, False)),
        (KvShape(1, 1, 576, 512, True), 2, None),
        (KvShape(1, 1, 26, 18, True), 13, None),
    ],
)
def test_prefill_is_right_and_any_chunk_gives_the_same_bits(back_end, shape, heads, window):
    inputs, positions = random_inputs(shape, heads), torch.arange(TOKENS)
    mask = positions[:, None] >= positions
    if window and window.chunked:
        mask &= positions[:, None] // window.tokens == positions // window.tokens
    elif window:
        mask &= positions[:, None] - positions < window.tokens
    by_head = (each.transpose(0, 1) for each in inputs)
    expected = torch.nn.functional.scaled_dot_product_attention(*by_head, mask, enable_gqa=True).transpose(0, 1)

    kernels = open_back_end(back_end)
    rows = 90 if interpreted(back_end) else TOKENS
    prefill = attend(kernels, shape, *inputs, window, last=rows)
    # The bf16 instruction takes the softmax's weights rounded to 8 bits.
    np.testing.assert_allclose(prefill, expected[-rows:], atol=1e-2 if back_end in ROUNDING else 2e-5)
    for last in (1, 83):
        chunk = attend(kernels, shape, *inputs, window, last=last)
        np.testing.assert_allclose(chunk, prefill[-last:], rtol=0, atol=2e-5 if back_end == "reference" else 0)


def test_a_page_holds_the_latent_once():
    assert native().page_bytes(KvShape(61, 1, 576, 512, True)) == 32 * 70_272


@each_own_back_end
@pytest.mark.parametrize("stale", [float("nan"), float("inf"), -3.4e38])
def test_what_an_earlier_request_left_in_a_page_changes_no_bit(back_end, stale):
    shape = KvShape(1, 1, 64, 64, False)
    inputs, kernels = random_inputs(shape, 2), open_back_end(back_end)
    clean = attend(kernels, shape, *inputs, last=3)
    assert np.isfinite(clean).all()
    np.testing.assert_array_equal(attend(kernels, shape, *inputs, stale=stale, last=3), clean)
