"""Paged attention, against PyTorch's own."""

import numpy as np
import pytest
import torch

from splitfire.kernels.batch import Batch, Rows
from splitfire.kv.keys import blocks_for
from splitfire.kv.spec import KvShape, Window
from support.native import (
    ROUNDING,
    each_back_end,
    each_isa,
    each_own_back_end,
    interpreted,
    native,
    on_host,
    open_back_end,
)

TOKENS = 1100
FEW_POSITIONS = range(477, 610, 3)  # for the interpreter: across the end of a span, and of each chunk and window


def attention_over(kernels, shape, queries, keys, values, window=None, stale=0.0, sinks=None):
    """Writes the tokens, and stale ones after them. Gives a function of positions, whose first must never go down."""
    tokens, pages = len(keys), blocks_for(len(keys))
    cache, batch = kernels.kv_cache(shape, pages + 1), Batch(tokens, 1, 1, pages)
    batch.page_tables[0, 0] = np.random.default_rng(0).permutation(pages)

    def rows(tensor, positions):
        batch.tokens.count[0], batch.tokens.positions[: len(tensor)] = len(tensor), positions
        buffer = Rows(kernels.zeros(tokens, tensor[0].numel()), batch.tokens).heads(tensor.shape[1])
        buffer.data[: len(tensor)] = kernels.constant(tensor.numpy())
        return buffer

    last_page = range(32 * pages - 32, 32 * pages)
    kernels.write_kv(cache, 0, *(rows(torch.full_like(each[:32], stale), last_page) for each in (keys, values)))
    kernels.write_kv(cache, 0, rows(keys, range(tokens)), rows(values, range(tokens)))

    def attend(positions):
        out = rows(torch.zeros(len(positions), queries.shape[1], shape.value_dim), positions)
        if window:  # the pages before it now belong to someone else
            passed = batch.page_tables[0, 0, : window.first_visible(positions[0]) // 32]
            cache.data[[pages, *passed.tolist()]] = 255 if isinstance(cache.data, np.ndarray) else float("nan")
            passed[:] = pages
        own, logits = rows(queries[list(positions)], positions), None if sinks is None else kernels.constant(sinks)
        kernels.attend(cache, 0, own, shape.key_dim**-0.5, out, window, sinks=logits)
        return on_host(out.data[: len(positions)])

    return attend


def random_inputs(shape, heads, tokens):
    torch.manual_seed(0)
    sizes = ((heads, shape.key_dim), (shape.heads, shape.key_dim), (shape.heads, shape.value_dim))
    queries, keys, values = (torch.randn(tokens, *size).bfloat16().float() for size in sizes)
    return 2 * queries, keys, keys[..., : shape.value_dim] if shape.values_in_keys else values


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
        (KvShape(1, 1, 512, 512, False), 2, None),
        (KvShape(1, 1, 26, 18, True), 13, None),
    ],
)
def test_prefill_is_right_and_any_chunk_gives_the_same_bits(back_end, shape, heads, window):
    rows, chunk_rows = (FEW_POSITIONS, 7) if interpreted(back_end) else (range(TOKENS), 83)
    inputs, positions = random_inputs(shape, heads, rows.stop), torch.arange(rows.stop)
    mask = positions[:, None] >= positions
    if window and window.chunked:
        mask &= positions[:, None] // window.tokens == positions // window.tokens
    elif window:
        mask &= positions[:, None] - positions < window.tokens
    by_head = (each.transpose(0, 1) for each in inputs)
    expected = torch.nn.functional.scaled_dot_product_attention(*by_head, mask, enable_gqa=True).transpose(0, 1)

    attend = attention_over(open_back_end(back_end), shape, *inputs, window)
    prefill = attend(rows)
    # The bf16 instruction takes the softmax's weights rounded to 8 bits.
    np.testing.assert_allclose(prefill, expected[list(rows)], atol=1e-2 if back_end in ROUNDING else 2e-5)
    for last in (chunk_rows, 1):
        chunk = attend(rows[-last:])
        np.testing.assert_allclose(chunk, prefill[-last:], rtol=0, atol=2e-5 if back_end == "reference" else 0)


@each_back_end
@pytest.mark.parametrize("window", [None, Window(128, False)])
def test_a_sink_takes_its_share_of_the_softmax_with_the_same_bits_in_any_chunk(back_end, window):
    shape, sinks = KvShape(1, 2, 64, 64, False), np.float32([6, -200, 300, 3])
    rows = range(505, 520) if interpreted(back_end) else range(600)
    inputs = random_inputs(shape, 4, rows.stop)
    queries, keys, values = (each.double().transpose(0, 1).repeat_interleave(4 // each.shape[1], 0) for each in inputs)
    ages = torch.arange(rows.stop)[:, None] - torch.arange(rows.stop)
    scores = (queries @ keys.mT / 8).masked_fill((ages < 0) | (ages >= (128 if window else 600)), -torch.inf)
    weights = scores.exp() / (scores.exp().sum(-1, keepdim=True) + torch.tensor(sinks).double().exp()[:, None, None])

    attend = attention_over(open_back_end(back_end), shape, *inputs, window, sinks=sinks)
    prefill, expected = attend(rows), (weights @ values).transpose(0, 1)[list(rows)]
    np.testing.assert_allclose(prefill, expected, atol=1e-2 if back_end in ROUNDING else 2e-5)
    np.testing.assert_allclose(attend(rows[-1:]), prefill[-1:], rtol=0, atol=2e-5 if back_end == "reference" else 0)


def test_a_page_holds_the_latent_once():
    assert native().page_bytes(KvShape(61, 1, 576, 512, True)) == 32 * 70_272


@each_own_back_end
@pytest.mark.parametrize("stale", [float("nan"), float("inf"), -3.4e38])
def test_what_an_earlier_request_left_in_a_page_changes_no_bit(back_end, stale):
    shape = KvShape(1, 1, 64, 64, False)
    tokens, kernels = 76 if interpreted(back_end) else TOKENS, open_back_end(back_end)
    inputs, rows = random_inputs(shape, 2, tokens), range(tokens - 3, tokens)
    clean = attention_over(kernels, shape, *inputs)(rows)
    assert np.isfinite(clean).all()
    np.testing.assert_array_equal(attention_over(kernels, shape, *inputs, stale=stale)(rows), clean)


@each_isa
@pytest.mark.parametrize(
    "shape", [KvShape(1, 1, 26, 18, True), KvShape(1, 1, 80, 80, False), KvShape(1, 1, 104, 160, False)]
)
def test_widths_that_end_inside_a_tile_read_nothing_of_the_next_page(isa, shape):
    inputs, window = random_inputs(shape, 3, 200), Window(40, False)
    queries, keys, values = (each.transpose(0, 1) for each in inputs)
    expected = torch.nn.functional.scaled_dot_product_attention(
        queries[:, -1:], keys[:, -40:], values[:, -40:], enable_gqa=True
    )
    attended = attention_over(native(isa), shape, *inputs, window)([199])
    np.testing.assert_allclose(attended[0], expected[:, 0], atol=1e-2 if isa in ROUNDING else 2e-5)
