"""The integer formats' matmuls against numpy, on every dot-product instruction, and the quantiser."""

from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16
from xxhash import xxh3_64_hexdigest

from splitfire.errors import CheckpointError
from splitfire.kernels.checks.rig import noise
from splitfire.kernels.cpu.integers import supported_dots
from splitfire.kernels.cpu.quantiser import column_factors, quantise
from splitfire.kernels.integer_matrix import IntegerMatrix, hadamard
from splitfire.kernels.integers import FINE_INT4, GGUF_FORMATS, INT4, INT5, INT6, INT8, INTEGER_FORMATS
from splitfire.kernels.shapes import MatrixShape
from splitfire.models.rounding import ROUNDING_VERSION
from support.cluster import FULL
from support.native import BEST, exact_matmul, native, on_host, open_back_end, random_matrix, rows_of

each_dot = pytest.mark.parametrize("dot", supported_dots())
each_format = pytest.mark.parametrize("format", INTEGER_FORMATS.values(), ids=INTEGER_FORMATS)
each_rotated = pytest.mark.parametrize("format", [INT8, INT6, INT5, INT4, FINE_INT4], ids=lambda format: format.name)
ON_TRITON = INTEGER_FORMATS.values() if FULL else [INT4, GGUF_FORMATS["Q4_K"]]


def with_dot(dot, threads=2):
    kernels = native(threads=threads)
    kernels.use_dot(dot)
    return kernels


def shapes_of(format):
    """They have several spans, and a short last span, group and panel."""
    long, short = (1100, 37) if format.rotated else (1280, 256) if format.super_group_inputs else (1120, 32)
    return MatrixShape(70, long, 2, integers=format), MatrixShape(23, short, gated=True, integers=format)


def stack_of(kernels, shape, random):
    stored, exact = zip(*(random_matrix(random, shape) for _ in range(shape.count)), strict=True)
    encoded = kernels.encode(iter(stored), shape)
    assert encoded.size == pytest.approx(kernels.storage.matrix_bytes(shape), abs=1)
    return kernels.matrix(encoded, shape), stored, exact


def multiply(kernels, matrix, x):
    count, heads = x.shape[:2]
    out = rows_of(kernels, np.zeros((count, heads * matrix.shape.outputs))).heads(heads)
    kernels.linear(rows_of(kernels, x.reshape(count, -1)).heads(heads), matrix, out)
    return on_host(out.data)


def on_the_grid(random, matrix, count):
    """Returns inputs that rounding to int8 leaves as they are, so that only fp32's rounding remains."""
    size, stored = matrix.format.group_inputs, matrix.codes.shape[1]
    x = random.integers(-127, 128, (count, stored)).astype(np.float64)
    x[:, ::size] = 127
    x *= random.uniform(0.002, 0.02, (count, -(-stored // size))).repeat(size, 1)[:, :stored]
    return (x.reshape(-1, 64) @ hadamard()).reshape(x.shape) / matrix.columns if matrix.format.rotated else x


@each_dot
@each_format
def test_inputs_that_need_no_rounding_give_the_exact_result(dot, format):
    kernels, random = with_dot(dot), np.random.default_rng(0)
    shape = MatrixShape(70, 1280 if format.super_group_inputs else 1088, integers=format)
    matrix, (stored,), (exact,) = stack_of(kernels, shape, random)
    x = on_the_grid(random, stored, 35)
    np.testing.assert_allclose(multiply(kernels, matrix, x[:, None])[:, 0], x @ exact.T, atol=3e-5, rtol=1e-5)


@each_dot
@pytest.mark.parametrize("name", ["Q8_0", "IQ4_NL", "Q6_K", "rotated_int4"])
def test_the_largest_levels_and_inputs_do_not_saturate(dot, name):
    kernels, shape = with_dot(dot), MatrixShape(2, 256, integers=INTEGER_FORMATS[name])
    stored, _ = random_matrix(np.random.default_rng(0), shape)
    stored.codes[0], stored.codes[1] = 0, (1 << shape.integers.bits) - 1
    x = np.array([[1.0], [-1.0]]).repeat(256, 1)
    x = (x.reshape(-1, 64) @ hadamard()).reshape(x.shape) / stored.columns if shape.integers.rotated else x
    results = multiply(kernels, kernels.matrix(kernels.encode([stored], shape), shape), x[:, None])
    np.testing.assert_allclose(results[:, 0], x @ stored.dequantised().T, rtol=1e-4, atol=1e-4)


@each_dot
@each_format
def test_a_row_has_the_same_bits_in_any_batch_and_with_any_fused_instruction(dot, format):
    for shape in shapes_of(format):
        kernels, random = with_dot(dot, threads=3), np.random.default_rng(0)
        matrix, _, exact = stack_of(kernels, shape, random)
        x = random.normal(size=(270, shape.count, shape.inputs)).astype(np.float32)
        together = multiply(kernels, matrix, x)
        for head, weights in enumerate(exact):
            expected = exact_matmul(x[:, head], weights, shape)
            assert np.linalg.norm(together[:, head] - expected) < 0.015 * np.linalg.norm(expected)
        for count in (*range(1, 14), 17, 33):
            np.testing.assert_array_equal(multiply(kernels, matrix, x[:count]), together[:count])
        if dot != "portable":
            np.testing.assert_array_equal(multiply(native(threads=1), matrix, x), together)


@pytest.mark.parametrize("format", ON_TRITON, ids=lambda format: format.name)
def test_the_triton_kernels_multiply_them(format):
    kernels, random = open_back_end("triton"), np.random.default_rng(0)
    for shape in shapes_of(format):
        matrix, _, exact = stack_of(kernels, shape, random)
        x = random.normal(size=(17, shape.count, shape.inputs)).astype(np.float32)
        together = multiply(kernels, matrix, x)
        for head, weights in enumerate(exact):
            expected = exact_matmul(x[:, head], weights, shape)
            assert np.linalg.norm(together[:, head] - expected) < 0.007 * np.linalg.norm(expected)
    np.testing.assert_array_equal(multiply(kernels, matrix, x[:3]), together[:3])


@pytest.mark.full
@pytest.mark.parametrize("format", [INT8, GGUF_FORMATS["Q4_1"]], ids=lambda format: format.name)
def test_the_triton_kernels_unpack_them_for_a_long_prompt_with_the_same_bits(format):
    kernels, random = open_back_end("triton"), np.random.default_rng(0)
    matrix, _, _ = stack_of(kernels, shape := shapes_of(format)[1], random)
    x = random.normal(size=(520, 1, shape.inputs)).astype(np.float32)
    np.testing.assert_array_equal(multiply(kernels, matrix, x)[:3], multiply(kernels, matrix, x[:3]))


@pytest.mark.parametrize(
    ("back_end", "format"),
    [(each, format) for each in (*supported_dots(), "reference") for format in INTEGER_FORMATS.values()]
    + [("triton", format) for format in ON_TRITON],
    ids=lambda each: getattr(each, "name", each),
)
def test_an_embedding_is_looked_up_without_rounding(back_end, format):
    kernels = with_dot(back_end) if back_end in supported_dots() else open_back_end(back_end)
    shape, ids = replace(shapes_of(format)[0], count=1), np.array([69, 0, 17, 47], np.int32)
    table, _, (exact,) = stack_of(kernels, shape, np.random.default_rng(0))
    out = rows_of(kernels, np.zeros((len(ids), shape.inputs)))
    kernels.embed(table, ids, out)
    np.testing.assert_allclose(on_host(out.data[:, 0]), exact[ids], atol=1e-6 * np.abs(exact).max())


@each_dot
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_an_input_that_is_not_finite_spoils_its_own_row_and_no_other(dot, bad):
    kernels, random = with_dot(dot), np.random.default_rng(0)
    for format in (INT8, GGUF_FORMATS["Q4_0"]):
        matrix, _, _ = stack_of(kernels, MatrixShape(40, 128, integers=format), random)
        x = random.normal(size=(17, 1, 128))
        x[1, 0, 5], x[2], x[3] = bad, 0, 1e-40
        results = multiply(kernels, matrix, x)
        assert not np.isfinite(results[1]).any() and np.isfinite(np.delete(results, 1, 0)).all()
        assert not results[2:4].any()


@each_format
def test_rows_are_packed_without_loss(format):
    shape = shapes_of(format)[0]
    matrix, exact = random_matrix(np.random.default_rng(0), shape)
    rows = matrix.to_rows()
    assert rows.shape == (shape.rows, format.row_bytes(shape.inputs))
    restored = IntegerMatrix.from_rows(format, rows, shape.inputs, matrix.columns)
    np.testing.assert_array_equal(restored.dequantised(), exact)


def test_arrays_that_do_not_make_a_matrix_are_refused():
    matrix, _ = random_matrix(np.random.default_rng(0), MatrixShape(4, 256, integers=GGUF_FORMATS["Q4_K"]))
    for change in ({"multipliers": None}, {"scales": matrix.scales[:3]}, {"codes": matrix.codes | 16}):
        with pytest.raises(ValueError, match="Q4_K"):
            replace(matrix, **change)
    with pytest.raises(CheckpointError, match="NaN"):
        replace(matrix, offsets=np.full_like(matrix.offsets, np.inf))


@pytest.mark.parametrize(
    ("format", "error"), [(INT8, 0.0075), (INT6, 0.027), (INT5, 0.052), (INT4, 0.085), (FINE_INT4, 0.077)]
)
@pytest.mark.parametrize("size", [1e-12, 0.02, 1e6])
def test_rounding_errs_no_more_than_on_normal_weights_whatever_their_size_and_outliers(format, error, size):
    random = np.random.default_rng(0)
    columns = np.exp(random.normal(0, 0.5, 300))
    weights = random.standard_t(4, (200, 300)) * np.exp(random.normal(size=(200, 1))) * columns * size
    weights[3], weights[:, 7] = 0, 0
    weights = weights.astype(bfloat16)
    matrix, exact = quantise(weights, format, column_factors(weights)), weights.astype(np.float64)
    errors, sizes = (np.linalg.norm(each / matrix.columns, axis=1) for each in (matrix.dequantised() - exact, exact))
    assert errors[3] == 0 and np.mean(np.delete(errors, 3) / np.delete(sizes, 3)) < error


@each_rotated
def test_a_matrix_of_zeros_stays_zero(format):
    weights = np.zeros((3, 70), np.float16)
    assert not quantise(weights, format, column_factors(weights, np.zeros(70, np.float32))).dequantised().any()


@each_dot
@pytest.mark.parametrize(
    ("format", "expected"),
    [
        (INT5, "eb33185636605d47"),
        (INT6, "ca6ab9ed31145a44"),
        (INT8, "7a062ea1260f1128"),
        (INT4, "716d1f45fd8f47cb"),
        (FINE_INT4, "6da259b4885b3012"),
    ],
)
def test_every_machine_rounds_to_the_same_bytes_and_a_row_as_it_would_alone(dot, format, expected):
    """If these change on purpose, raise ROUNDING_VERSION."""
    weights = (noise(1, 37, 200) * noise(2, 37, 200) * (2.1 + noise(3, 200))).astype(bfloat16)
    matrix = quantise(weights, format, column_factors(weights, noise(4, 200)), dot)
    assert (ROUNDING_VERSION, xxh3_64_hexdigest(matrix.to_rows().tobytes() + matrix.columns.tobytes())) == (1, expected)
    np.testing.assert_array_equal(
        quantise(weights[20:23], format, matrix.columns, dot).to_rows(), matrix.to_rows()[20:23]
    )


def test_an_instruction_set_gets_no_wider_a_dot_product_than_its_own():
    assert supported_dots("portable") == ["portable"]
    assert not {"amx", "avx512vnni"} & {*supported_dots("avx2")}
    assert supported_dots(BEST)[0] == supported_dots()[0]
