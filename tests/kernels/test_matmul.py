"""Matmuls and the packed memory format, against numpy in fp64."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16
from xxhash import xxh3_64_hexdigest

from splitfire.kernels.shapes import MatrixShape
from support.native import each_isa, each_own_back_end, interpreted, native, on_host, open_back_end, rows_of


def matrix_of(kernels, weights, gated=False):
    shape = MatrixShape(len(weights) // (2 if gated else 1), weights.shape[1], gated=gated)
    return kernels.matrix(kernels.encode([weights], shape), shape)


def multiply(kernels, inputs, matrix, bias):
    x, out = rows_of(kernels, inputs), rows_of(kernels, np.full((len(inputs), matrix.shape.outputs + 1), 7))
    kernels.linear(x, matrix, out.columns(0, matrix.shape.outputs), kernels.constant(bias))
    assert (out.data[:, 0, -1] == 7).all(), "wrote past the last output"
    return on_host(out.data[:, 0, :-1])


def read_back(kernels, matrix):
    out = rows_of(kernels, np.zeros((matrix.shape.outputs, matrix.shape.inputs)))
    kernels.embed(matrix, np.arange(matrix.shape.outputs, dtype=np.int32), out)
    return on_host(out.data[:, 0])


@each_isa
@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    rows=st.integers(1, 70) | st.sampled_from([256, 257, 264, 265, 600]),
    outputs=st.integers(1, 100),
    inputs=st.integers(1, 70) | st.sampled_from([511, 512, 513, 1100]),
    gated=st.booleans(),
    dtype=st.sampled_from([bfloat16, bfloat16, np.float16, np.float32]),
)
def test_any_shape_is_right_and_each_row_is_as_it_would_be_alone(isa, rows, outputs, inputs, gated, dtype):
    check_matmul(isa, rows, outputs, inputs, gated, dtype)


@each_own_back_end
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs", "gated", "dtype"),
    [
        (1, 1, 1, False, bfloat16),
        (16, 65, 513, False, bfloat16),
        (70, 33, 1100, True, bfloat16),
        (513, 70, 577, True, bfloat16),
        (17, 40, 70, True, np.float16),
        (3, 100, 64, False, np.float32),
    ],
)
def test_shapes_at_the_edges_of_tiles_and_splits(back_end, rows, outputs, inputs, gated, dtype):
    """Few and fixed, since a GPU compiles kernels for each."""
    check_matmul(back_end, rows, outputs, inputs, gated, dtype)


@each_own_back_end
@pytest.mark.parametrize("heads", [1, 3])
def test_fp16_weights_take_inputs_of_any_size_that_bf16_holds(back_end, heads):
    """A GPU multiplies them in fp16, whose own range ends at 65,504."""
    random, kernels, shape = np.random.default_rng(0), open_back_end(back_end), MatrixShape(20, 2100, heads)
    weights = random.normal(0, 0.02, (heads, shape.outputs, shape.inputs)).astype(np.float16)
    sizes = random.permutation(np.repeat([0, 1e-30, 1e-7, 1, 7e4, 1e30], heads)).reshape(-1, heads, 1)
    x = random.normal(size=(len(sizes), heads, shape.inputs)) * sizes
    x[:, :, -1] *= 1e4  # an outlier, in the last block
    x = x.astype(bfloat16).astype(np.float64)
    out = rows_of(kernels, np.zeros((len(x), heads * shape.outputs))).heads(heads)
    matrix = kernels.matrix(kernels.encode(list(weights), shape), shape)
    kernels.linear(rows_of(kernels, x.reshape(len(x), -1)).heads(heads), matrix, out)
    errors = on_host(out.data) - np.einsum("rhi,hoi->rho", x, weights.astype(np.float64))
    assert (np.abs(errors) <= 1e-3 * sizes).all()


def check_matmul(back_end, rows, outputs, inputs, gated, dtype):
    random = np.random.default_rng(rows)
    height = outputs * (2 if gated else 1)
    # A few tiny weights make escapes. The inputs are exact in bf16, so no instruction set rounds them.
    tiny = random.random((height, inputs)) < (0.0005 if interpreted(back_end) else 0.02)
    scales = np.where(tiny, 2.0 ** -random.integers(60, size=(height, inputs)), 1)
    weights = (random.normal(size=(height, inputs)) * scales / inputs**0.5).astype(dtype)
    x = random.normal(size=(rows, inputs)).astype(bfloat16).astype(np.float32)
    bias = random.normal(size=height).astype(np.float32)
    expected = x.astype(np.float64) @ weights.astype(np.float64).T + bias
    if gated:
        gate, rest = np.split(expected, 2, axis=1)
        expected = gate / (1 + np.exp(-gate)) * rest

    packed, dense = open_back_end(back_end, 3), open_back_end(back_end, 1, packed=False)
    together = multiply(packed, x, matrix_of(packed, weights, gated), bias)
    np.testing.assert_allclose(together, expected, atol=5e-5)
    for kernels in (packed, dense):
        np.testing.assert_array_equal(
            multiply(kernels, x[-1:], matrix_of(kernels, weights, gated), bias), together[-1:]
        )


@each_isa
@pytest.mark.parametrize("inputs", [5, 33, 420, 1100])
def test_neither_the_other_rows_nor_an_earlier_matmul_changes_a_bit(isa, inputs):
    """The batches end in each kind of tile, and NaN fills the other rows and whatever the scratch memory has left."""
    random, kernels, bias = np.random.default_rng(0), native(isa, 1), np.zeros(40, np.float32)
    matrix = matrix_of(kernels, random.normal(size=(40, inputs)).astype(bfloat16))
    poison = matrix_of(kernels, np.full((40, 1200), np.nan, bfloat16))
    x = random.normal(size=(300, inputs)).astype(np.float32)
    alone = np.concatenate([multiply(kernels, row[None], matrix, bias) for row in x[:70]])
    assert np.isfinite(alone).all()
    for rows in (2, 15, 16, 17, 32, 33, 48, 49, 64, 65, 300):
        multiply(kernels, np.full((300, 1200), np.nan), poison, bias)
        batch = np.where(np.arange(rows)[:, None] % 3 == 1, np.nan, x[:rows])
        kept = np.flatnonzero(np.arange(min(rows, 70)) % 3 != 1)
        np.testing.assert_array_equal(multiply(kernels, batch, matrix, bias)[kept], alone[kept])


@each_own_back_end
def test_every_bf16_pattern_survives_packing_as_an_escape_or_in_a_palette(back_end):
    random, kernels = np.random.default_rng(0), open_back_end(back_end)
    shape, patterns = MatrixShape(1031, 1021), np.arange(1 << 16)
    if interpreted(back_end):  # each exponent; tests/cuda/test_encoding.py has each pattern
        shape, patterns = MatrixShape(15, 1021), np.arange(256) << 7 | random.integers(1 << 16, size=256) & 0x807F
    bits = random.normal(size=(shape.outputs, shape.inputs)).astype(bfloat16).view(np.uint16)
    bits.flat[random.choice(bits.size, len(patterns), replace=False)] = patterns
    encoded = kernels.encode([bits.view(bfloat16)], shape)
    assert encoded.size < kernels.storage.matrix_bytes(shape, "F16"), "it was left dense"
    matrix = kernels.matrix(encoded, shape)
    expected, found = bits.astype(np.uint32) << 16, read_back(kernels, matrix)
    if back_end == "triton":  # a GPU's arithmetic makes every NaN the same
        expected, found = (np.where(np.isnan(each), np.nan, each) for each in (expected.view(np.float32), found))
    np.testing.assert_array_equal(found.view(np.uint32), expected.view(np.uint32))


@each_own_back_end
def test_every_fp16_pattern_is_read_exactly(back_end):
    weights, kernels = np.arange(1 << 16).astype(np.uint16).view(np.float16).reshape(128, 512), open_back_end(back_end)
    np.testing.assert_array_equal(read_back(kernels, matrix_of(kernels, weights)), weights.astype(np.float32))


@pytest.mark.parametrize("back_end", ["portable", "triton"])
@pytest.mark.parametrize(("kind", "bits_per_weight"), [("normal", 12.02), ("noise", 16.01)])
def test_weights_take_twelve_bits_or_stay_dense(back_end, kind, bits_per_weight):
    random, shape = np.random.default_rng(0), (512, 1024)
    noise = random.integers(1 << 16, size=shape, dtype=np.uint16).view(bfloat16)
    weights = random.normal(size=shape).astype(bfloat16) if kind == "normal" else noise
    encoded = open_back_end(back_end).encode([weights], MatrixShape(*shape))
    assert 8 * encoded.size / weights.size == pytest.approx(bits_per_weight, abs=0.02)


@pytest.mark.parametrize(
    ("packed", "expected"), [(True, "cpu-3-packed 51e615f36e77a4e7"), (False, "cpu-3-dense 28c18c5b867c711b")]
)
def test_the_memory_layout_changes_only_with_its_version(packed, expected):
    """The weight cache trusts the version. If this fails, raise it, then update the digests."""
    bits = np.arange(70 * 301, dtype=np.uint16).reshape(70, 301) * 7 % 2003 + 0x3800
    bits[::9, ::50] *= 31
    kernels = native(packed=packed)
    encoded = matrix_of(kernels, bits.view(bfloat16), gated=True).data
    assert f"{kernels.matrix_format} {xxh3_64_hexdigest(encoded)}" == expected
