"""Gates, scales and soft caps, against PyTorch in fp64."""

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16

from splitfire.kernels.integers import INT8
from splitfire.kernels.shapes import GELU_TANH, SIGMOID, SILU, Activation, MatrixShape
from support.native import each_back_end, interpreted, on_host, open_back_end, random_matrix, rows_of

CLAMPED = Activation("clamped_swiglu", 1.702, 1.25)
TRUTHS = {
    SILU: lambda g, u: torch.nn.functional.silu(g) * u,
    GELU_TANH: lambda g, u: torch.nn.functional.gelu(g, approximate="tanh") * u,
    CLAMPED: lambda g, u: g.clamp(max=1.25) * (1.702 * g.clamp(max=1.25)).sigmoid() * (u.clamp(-1.25, 1.25) + 1),
    SIGMOID: lambda g, u: g.sigmoid() * u,
}


def truth(activation, gates, values):
    return TRUTHS[activation](*(torch.tensor(each, dtype=torch.float64) for each in (gates, values))).numpy()


@each_back_end
@pytest.mark.parametrize("activation", TRUTHS, ids=lambda each: each.kind)
def test_a_gate_is_right_at_any_size_and_keeps_a_nan(back_end, activation):
    kernels, random = open_back_end(back_end), np.random.default_rng(0)
    gates, values = random.normal(0, 3, (2, 9, 77)).astype(np.float32)
    gates[0, :8], values[1, 0] = (0, 100, -100, 1e15, -1e15, 1e-20, -1e-20, np.nan), np.nan
    x = rows_of(kernels, values)
    kernels.gate(x, rows_of(kernels, gates), activation)
    np.testing.assert_allclose(on_host(x.data[:, 0]), truth(activation, gates, values), rtol=2e-6, atol=2e-6)


@each_back_end
@pytest.mark.parametrize("activation", [GELU_TANH, CLAMPED], ids=lambda each: each.kind)
@pytest.mark.parametrize("integers", [None, INT8], ids=["bf16", "int8"])
def test_a_gated_matmul_is_the_gate_of_its_two_halves_in_any_batch(back_end, activation, integers):
    kernels, random = open_back_end(back_end), np.random.default_rng(0)
    gated, plain = MatrixShape(37, 128, gated=True, integers=integers), MatrixShape(74, 128, integers=integers)
    stored, bias = random_matrix(random, gated)[0], kernels.constant(random.normal(size=74).astype(np.float32))
    x = random.normal(size=(17 if interpreted(back_end) else 70, 128)).astype(bfloat16)

    def multiply(shape, count):
        out = rows_of(kernels, np.zeros((count, shape.outputs)))
        kernels.linear(
            rows_of(kernels, x[:count]), kernels.matrix(kernels.encode([stored], shape), shape), out, bias, activation
        )
        return on_host(out.data[:, 0])

    together, halves = multiply(gated, len(x)), np.split(multiply(plain, len(x)), 2, axis=1)
    np.testing.assert_allclose(together, truth(activation, *halves), rtol=1e-5, atol=1e-5)
    if back_end != "reference":
        np.testing.assert_array_equal(multiply(gated, 1), together[:1])


@each_back_end
def test_scale_touches_only_its_columns_of_the_live_rows(back_end):
    kernels, values = open_back_end(back_end), np.random.default_rng(0).normal(size=(20, 90)).astype(np.float32)
    x, expected = rows_of(kernels, values), values.copy()
    x.row_set.count[0] = 19
    kernels.scale(x.columns(3, 74).heads(2), kernels.constant(np.float32([0.3])))
    expected[:19, 3:77] *= np.float32(0.3)
    np.testing.assert_array_equal(on_host(x.data[:, 0]), expected)


@each_back_end
def test_a_soft_cap_has_the_same_bits_wherever_ranks_cut_and_hides_no_overflow(back_end):
    kernels, values = open_back_end(back_end), np.random.default_rng(0).normal(0, 25, (2, 33_003)).astype(np.float32)
    values[0, :6] = 0, 1e30, -1e30, np.inf, -np.inf, np.nan
    whole, parts = rows_of(kernels, values), rows_of(kernels, values)
    kernels.soft_cap(whole, 30)
    expected = np.where(np.isfinite(values), 30 * np.tanh(values.astype(np.float64) / 30), np.nan)
    np.testing.assert_allclose(on_host(whole.data[:, 0]), expected, rtol=0, atol=2e-5)
    if back_end != "reference":
        for start, width in ((0, 37), (37, 32_966)):
            kernels.soft_cap(parts.columns(start, width), 30)
        np.testing.assert_array_equal(on_host(parts.data), on_host(whole.data))
