"""The 8-bit KV cache, against a definition of its rounding in numpy and against PyTorch's attention."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from ml_dtypes import float8_e4m3fn

from splitfire.config import KvCacheDtype
from splitfire.kernels.checks.rig import Rig, batch_of, read
from splitfire.kv.spec import KvShape, Window
from support.native import ROUNDING, each_back_end, each_own_back_end, interpreted, native, open_back_end

each_dtype = pytest.mark.parametrize("dtype", [KvCacheDtype.INT8, KvCacheDtype.FP8], ids=str)
LARGEST = np.float32(float.fromhex("0x1.fep127"))


def rounded(tokens, shape):
    """Returns the stored bytes of [token, head, stored_dim] values, and the values that those stand for."""
    codes, scales, int8 = [], [], shape.dtype is KvCacheDtype.INT8
    finite = np.where(np.isnan(tokens), -LARGEST, tokens.clip(-LARGEST, LARGEST))
    for part in np.split(finite, [shape.value_dim if shape.values_in_keys else shape.key_dim], -1):
        scales.append(np.abs(part).max(-1, keepdims=True).clip(2**-60) / np.float32(127 if int8 else 448))
        scaled = part / scales[-1]
        normal = np.copysign(np.abs(scaled).clip(2**-6), scaled)
        codes.append(np.rint(scaled).astype(np.int8) if int8 else normal.astype(float8_e4m3fn))
    stored = np.concatenate([each.view(np.uint8) for each in codes + scales], -1)
    return stored, np.concatenate([code.astype(float) * scale for code, scale in zip(codes, scales, strict=True)], -1)


def random_tokens(shape, count):
    """Their sizes differ from token to token, and between the two parts of a token."""
    random = np.random.default_rng(0)
    sizes = random.uniform(0.2, 1.5, (count, shape.heads, 2)).repeat(shape.part_dims, -1)
    return (random.normal(size=sizes.shape) * sizes).astype(np.float32)


def keys_and_values(tokens, shape):
    first_value = 0 if shape.values_in_keys else shape.key_dim
    return tokens[..., : shape.key_dim], tokens[..., first_value : first_value + shape.value_dim]


def written(rig, shape, tokens, stale=0):
    """Returns a cache whose last layer holds the tokens, and in which all else is the byte `stale`."""
    rows = batch_of([range(len(tokens))]).tokens
    cache = rig.kernels.kv_cache(shape, rows.page_tables.size + 1)
    cache.data[:] = stale
    rig.kernels.write_kv(cache, shape.layers - 1, *(rig.holding(rows, each) for each in keys_and_values(tokens, shape)))
    return cache


def attended(rig, cache, queries, positions, window=None):
    rows, shape = batch_of([positions]).tokens, cache.shape
    out = rig.empty(rows, shape.value_dim, queries.shape[1])
    rig.kernels.attend(cache, shape.layers - 1, rig.holding(rows, queries[positions]), shape.key_dim**-0.5, out, window)
    return read(out)


@each_back_end
@each_dtype
@pytest.mark.parametrize(
    "shape",
    [
        KvShape(2, 3, 64, 48, False),
        KvShape(2, 2, 18, 38, False),
        KvShape(1, 1, 80, 64, True),
        KvShape(2, 1, 28, 18, True),
    ],
)
def test_stored_tokens_are_as_defined_and_move_between_pages(back_end, dtype, shape):
    shape, rig = replace(shape, dtype=dtype), Rig(open_back_end(back_end))
    tokens = random_tokens(shape, 32 + 19)
    tokens[1], tokens[2], tokens[3, :, 0] = 0, tokens[2] * 1e-30, 1e6
    tokens[4:7, :, 1] = np.array([np.nan, np.inf, -3.4e38])[:, None]
    tokens[7] = np.arange(shape.stored_dim) - 8.5  # ties, at a scale of 1
    tokens[7, :, [0, -1]] = 127 if dtype is KvCacheDtype.INT8 else 448
    cache, expected = written(rig, shape, tokens), rounded(tokens, shape)[0].transpose(1, 0, 2)
    copier = rig.kernels.copier(cache)
    assert cache.data.nbytes == 3 * rig.kernels.storage.page_bytes(shape)

    def exported(page, count):
        block = np.zeros((shape.layers * shape.heads, count * (shape.stored_dim + 8)), np.uint8)
        copier.export_page(page, count, block)
        return block

    def last_layer(block):
        return block[-shape.heads :].reshape(shape.heads, -1, shape.stored_dim + 8)

    np.testing.assert_array_equal(last_layer(exported(0, 32)), expected[:, :32])
    np.testing.assert_array_equal(last_layer(exported(1, 19)), expected[:, 32:])
    copier.import_page(0, 19, exported(1, 19))
    np.testing.assert_array_equal(last_layer(exported(0, 32)), np.hstack((expected[:, 32:], expected[:, 19:32])))


@each_back_end
@each_dtype
@pytest.mark.parametrize(
    ("shape", "heads", "window"),
    [
        (KvShape(1, 1, 64, 64, False), 3, None),
        (KvShape(1, 1, 28, 18, True), 13, Window(100, True)),
        pytest.param(KvShape(1, 1, 18, 38, False), 5, Window(100, True), marks=pytest.mark.full),
        pytest.param(KvShape(1, 1, 160, 160, False), 1, Window(77, False), marks=pytest.mark.full),
        pytest.param(KvShape(1, 1, 576, 512, True), 2, None, marks=pytest.mark.full),
        pytest.param(KvShape(1, 1, 512, 512, False), 2, None, marks=pytest.mark.full),
        pytest.param(KvShape(1, 1, 544, 32, False), 2, None, marks=pytest.mark.full),
    ],
)
def test_attention_is_right_and_any_chunk_gives_the_same_bits(back_end, dtype, shape, heads, window):
    shape, rig = replace(shape, dtype=dtype), Rig(open_back_end(back_end))
    rows = range(506, 530, 3) if interpreted(back_end) else range(490, 557)  # across the end of a span
    tokens = random_tokens(shape, rows.stop)
    queries = 2 * torch.randn(rows.stop, heads, shape.key_dim, generator=torch.Generator().manual_seed(0))
    queries = queries.bfloat16().double().numpy()
    seen, own = np.arange(rows.stop), np.array(rows)[:, None]
    firsts = np.array([[window.first_visible(position) if window else 0] for position in rows])
    inputs = (queries[rows], *keys_and_values(rounded(tokens, shape)[1], shape))
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(torch.from_numpy(each).transpose(0, 1) for each in inputs),
        torch.from_numpy((firsts <= seen) & (seen <= own)),
        enable_gqa=True,
    ).transpose(0, 1)

    cache = written(rig, shape, tokens)
    prefill = attended(rig, cache, queries, rows, window)
    np.testing.assert_allclose(prefill, expected, atol=2e-2 if back_end in ROUNDING else 3e-5)
    for last in (5, 1):
        chunk = attended(rig, cache, queries, rows[-last:], window)
        np.testing.assert_allclose(chunk, prefill[-last:], rtol=0, atol=2e-5 if back_end == "reference" else 0)


@each_own_back_end
@each_dtype
@pytest.mark.parametrize("shape", [KvShape(1, 1, 18, 18, False), KvShape(1, 1, 28, 18, True)])
def test_what_an_earlier_request_left_in_a_page_changes_no_bit(back_end, dtype, shape):
    shape, rig = replace(shape, dtype=dtype), Rig(open_back_end(back_end))
    tokens = random_tokens(shape, 41)
    # 126 fills codes with 448 or 126, and scales with 8e37. -1 makes scales NaN, as a GPU's new pool may have them.
    clean, *stale = (
        attended(rig, written(rig, shape, tokens, byte), tokens[..., : shape.key_dim], range(38, 41))
        for byte in ((0, 126, -1) if back_end == "triton" else (0, 126))
    )
    assert np.isfinite(clean).all()
    np.testing.assert_array_equal(stale, [clean] * len(stale))


@each_dtype
def test_pages_hold_at_least_1_85_times_the_tokens(dtype):
    for shape in (KvShape(32, 5, 64, 64, False), KvShape(32, 8, 128, 128, False), KvShape(61, 1, 576, 512, True)):
        assert native().page_bytes(shape) >= 1.85 * native().page_bytes(replace(shape, dtype=dtype))
