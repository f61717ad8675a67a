"""int4, FP8 and MXFP4 matrices, against numpy in fp64."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn
from xxhash import xxh3_64_hexdigest

from splitfire.errors import CheckpointError
from splitfire.kernels.cpu.encoding import LAYOUT_VERSION
from splitfire.kernels.matrices import Quantised
from splitfire.kernels.shapes import MXFP4, MatrixShape, Quantisation
from support.native import (
    ROUNDING,
    each_back_end,
    exact_matmul,
    interpreted,
    mxfp4_weights,
    native,
    on_host,
    open_back_end,
    random_matrix,
    rows_of,
)


@each_back_end
@pytest.mark.parametrize(
    "shape",
    [
        MatrixShape(70, 1120, 2, False, Quantisation("int4", 32, 1, 16)),
        MatrixShape(23, 1101, 1, True, Quantisation("int4", 96, 1, 32)),
        MatrixShape(48, 37, 3, True, Quantisation("int4", 37, 16, 16)),
        MatrixShape(300, 700, 1, False, Quantisation("fp8", 128, 128, 32)),
        MatrixShape(40, 600, 2, True, Quantisation("fp8", 128, 16, 32)),
        MatrixShape(33, 1030, 1, True, Quantisation("fp8", 4096, 1, 16)),
        MatrixShape(70, 1120, 2, False, MXFP4),
        MatrixShape(23, 96, 1, True, MXFP4),
    ],
)
def test_matmuls_are_right_and_each_row_is_as_it_would_be_alone(back_end, shape):
    kernels, random = open_back_end(back_end), np.random.default_rng(0)
    stored, exact = zip(*(random_matrix(random, shape) for _ in range(shape.count)), strict=True)
    matrix = kernels.matrix(kernels.encode(iter(stored), shape), shape)
    x = random.normal(size=(17 if interpreted(back_end) else 270, shape.count, shape.inputs)).astype(np.float32)
    if back_end == "triton" or (back_end in ROUNDING and shape.quantisation == MXFP4):  # both factors are bf16
        x = x.astype(bfloat16).astype(np.float32)
        exact = [weights.astype(np.float32).astype(bfloat16).astype(np.float64) for weights in exact]

    def multiply(count):
        out = rows_of(kernels, np.zeros((count, shape.count * shape.outputs))).heads(shape.count)
        kernels.linear(rows_of(kernels, x[:count].reshape(count, -1)).heads(shape.count), matrix, out)
        return on_host(out.data)

    together = multiply(len(x))
    for head, weights in enumerate(exact):
        np.testing.assert_allclose(together[:, head], exact_matmul(x[:, head], weights, shape), atol=2e-5, rtol=1e-5)
    if back_end != "reference":
        for count in [3] if interpreted(back_end) else range(1, 15):
            np.testing.assert_array_equal(multiply(count), together[:count])


@each_back_end
@pytest.mark.parametrize("kind", ["int4", "fp8"])
def test_every_value_is_read_exactly(back_end, kind):
    every = np.arange(-8, 8, dtype=np.int8) if kind == "int4" else np.arange(256, dtype=np.uint8).view(float8_e4m3fn)
    values = np.resize(every[~np.isnan(every)], (37, 301))
    scales = np.geomspace(1e-9, 1e5, 37).astype(bfloat16)[:, None]
    kernels, shape = open_back_end(back_end), MatrixShape(37, 301, quantisation=Quantisation(kind, 301, 1, 16))
    out = rows_of(kernels, np.zeros(values.shape))
    table = kernels.matrix(kernels.encode([Quantised(values, scales)], shape), shape)
    kernels.embed(table, np.arange(37, dtype=np.int32), out)
    np.testing.assert_array_equal(on_host(out.data[:, 0]), values.astype(np.float64) * scales.astype(np.float64))


@each_back_end
def test_every_mxfp4_code_is_read_exactly_at_every_scale(back_end):
    codes = np.random.default_rng(0).permuted(np.resize(np.arange(16, dtype=np.uint8), (23, 11, 32)), axis=2)
    codes, exponents = codes.reshape(23, -1), np.arange(253, dtype=np.uint8).reshape(23, 11)
    kernels, shape = open_back_end(back_end), MatrixShape(*codes.shape, quantisation=MXFP4)
    out = rows_of(kernels, np.zeros(codes.shape))
    table = kernels.matrix(kernels.encode([Quantised.from_mxfp4(codes, exponents)], shape), shape)
    kernels.embed(table, np.arange(23, dtype=np.int32), out)
    expected = mxfp4_weights(codes, exponents)
    expected[0, :64] = 0  # under 1e-37, where floats are subnormal
    np.testing.assert_array_equal(on_host(out.data[:, 0]), expected)


@pytest.mark.parametrize("exponent", [253, 255])
def test_an_mxfp4_scale_that_is_not_a_number_or_would_overflow_is_refused(exponent):
    matrix = Quantised.from_mxfp4(np.ones((1, 32), np.uint8), np.uint8([[exponent]]))
    with pytest.raises(CheckpointError, match="MXFP4 scale"):
        native().encode([matrix], MatrixShape(1, 32, quantisation=MXFP4))


@pytest.mark.parametrize("back_end", ["reference", "portable", "triton"])
@pytest.mark.parametrize(
    ("rule", "bits"), [(MXFP4, 4.25), (Quantisation("int4", 32, 1, 16), 4.5), (Quantisation("fp8", 128, 128), 8)]
)
def test_they_stay_quantised(back_end, rule, bits):
    shape = MatrixShape(256, 1024, 1, True, rule)
    encoded = open_back_end(back_end).encode([random_matrix(np.random.default_rng(0), shape)[0]], shape)
    assert 8 * encoded.size / (shape.rows * shape.inputs) == pytest.approx(bits, rel=0.003)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [(Quantisation("int4", 32, 1, 16), "3 42e49da68c203080"), (Quantisation("fp8", 64, 16), "3 19908ab0d94667cd")],
)
def test_the_memory_layout_changes_only_with_its_version(rule, expected):
    """The weight cache trusts the version. If this fails, raise it, then update the digests."""
    shape, ramp = MatrixShape(48, 128, 2, True, rule), np.arange(96 * 128).reshape(96, 128)
    values = (ramp * 7 % 2003 % 16 - 8).astype(np.int8 if rule.kind == "int4" else float8_e4m3fn)
    scales = 1.0 + ramp[:: rule.group_rows, :: rule.group_inputs].repeat(rule.group_rows, 0) % 251
    encoded = native().encode([Quantised(values, scales)] * 2, shape)
    assert f"{LAYOUT_VERSION} {xxh3_64_hexdigest(encoded)}" == expected


PLAIN, SCALES = np.zeros((2, 32), np.float32), np.ones((2, 1), np.float32)


@pytest.mark.parametrize(
    ("matrices", "kind", "error", "message"),
    [
        ([PLAIN], None, ValueError, "too few"),
        ([PLAIN] * 3, None, ValueError, "too many"),
        ([PLAIN, PLAIN.T], None, ValueError, "does not fit"),
        ([PLAIN, PLAIN.astype(bfloat16)], None, ValueError, "mix bfloat16 and float32"),
        ([PLAIN] * 2, "fp8", ValueError, "does not fit"),
        ([Quantised(PLAIN.astype(np.int8), SCALES[:1])] * 2, "int4", ValueError, "do not fit"),
        ([Quantised((PLAIN + 8).astype(np.int8), SCALES)] * 2, "int4", CheckpointError, "outside -8 to 7"),
        ([Quantised((PLAIN * np.nan).astype(float8_e4m3fn), SCALES)] * 2, "fp8", CheckpointError, "NaN"),
    ],
)
def test_matrices_that_do_not_fit_their_stack_are_refused(matrices, kind, error, message):
    with pytest.raises(error, match=message):
        native().encode(matrices, MatrixShape(2, 32, 2, quantisation=kind and Quantisation(kind, 32)))
