"""Routing and experts, against numpy in fp64."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from splitfire.kernels.shapes import MXFP4, Activation, MatrixShape, Quantisation, Routing
from support.native import (
    ROUNDING,
    each_back_end,
    exact_matmul,
    interpreted,
    on_host,
    open_back_end,
    random_matrix,
    rows_of,
)

HIDDEN, WIDTH, EXPERTS, TOP_K = 288, 40, 6, 3


@each_back_end
@pytest.mark.parametrize("normalise", [False, True])
def test_softmax_routing(back_end, normalise):
    kernels, logits = open_back_end(back_end), np.random.default_rng(0).normal(200, 3, (9, 33)).astype(np.float32)
    choices = rows_of(kernels, np.zeros((9, 8)))
    kernels.route(rows_of(kernels, logits), Routing(33, 4, normalise=normalise, softmax=True), None, choices)
    shares, best = np.exp(logits.astype(np.float64)), np.argsort(-logits)[:, :4]
    weights = np.take_along_axis(shares, best, 1)
    weights /= (weights if normalise else shares).sum(1, keepdims=True)
    np.testing.assert_allclose(on_host(choices.data[:, 0]), np.hstack((best, weights)), rtol=1e-5)


@each_back_end
def test_each_experts_scale_multiplies_its_weight_after_normalising_and_changes_no_choice(back_end):
    kernels, random = open_back_end(back_end), np.random.default_rng(0)
    logits, scales = random.normal(size=(9, 33)).astype(np.float32), random.normal(size=33).astype(np.float32)
    choices, routing = rows_of(kernels, np.zeros((9, 8))), Routing(33, 4, normalise=True, softmax=True)
    kernels.route(rows_of(kernels, logits), routing, None, choices, kernels.constant(scales))
    best = np.argsort(-logits)[:, :4]
    shares = np.exp(np.take_along_axis(logits, best, 1).astype(np.float64))
    expected = np.hstack((best, shares / shares.sum(1, keepdims=True) * scales[best]))
    np.testing.assert_allclose(on_host(choices.data[:, 0]), expected, rtol=1e-5)


@each_back_end
@pytest.mark.parametrize("rule", [None, MXFP4])
def test_experts_with_biases_and_a_clamped_gate(back_end, rule):
    kernels, random, ours = open_back_end(back_end), np.random.default_rng(0), range(1, 5)
    rows = 20 if interpreted(back_end) else 300
    shapes = MatrixShape(96, 160, len(ours), True, rule), MatrixShape(160, 96, len(ours), False, rule)
    stacks = [[random_matrix(random, shape) for _ in ours] for shape in shapes]
    matrices = [
        kernels.matrix(kernels.encode((stored for stored, _ in stack), shape), shape)
        for stack, shape in zip(stacks, shapes, strict=True)
    ]
    biases, x = [random.normal(size=(len(ours), shape.rows)) for shape in shapes], random.normal(size=(rows, 160))
    chosen, weights = random.random((rows, EXPERTS)).argsort()[:, :TOP_K], random.random((rows, TOP_K))

    expected = 0
    for expert, (_, up), (_, down), up_bias, down_bias in zip(ours, *stacks, *biases, strict=True):
        gate, rest = np.split(x @ up.T + up_bias, 2, axis=1)
        gate = np.minimum(gate, 1.5)
        gated = gate / (1 + np.exp(-1.702 * gate)) * (np.clip(rest, -1.5, 1.5) + 1)
        expected += (gated @ down.T + down_bias) * (weights * (chosen == expert)).sum(1, keepdims=True)

    def run(part):
        out, choices = rows_of(kernels, x[part] * np.nan), rows_of(kernels, np.hstack((chosen, weights))[part])
        vectors = tuple(kernels.constant(each.astype(np.float32).ravel()) for each in biases)
        options = {"adds": False, "activation": Activation("clamped_swiglu", 1.702, 1.5), "biases": vectors}
        kernels.experts(rows_of(kernels, x[part]), choices, *matrices, False, out, ours.start, **options)
        return on_host(out.data[:, 0])

    together = run(slice(None))
    np.testing.assert_allclose(together, expected, atol=5e-2 if back_end in ROUNDING else 2e-5)
    if back_end != "reference":
        np.testing.assert_array_equal(run(slice(3, 4)), together[3:4])


@each_back_end
@pytest.mark.parametrize(
    ("ours", "adds", "weighs_input", "rule", "dtype"),
    [
        (range(EXPERTS), True, False, None, bfloat16),
        (range(2, 5), False, True, None, bfloat16),
        (range(5, 6), False, False, Quantisation("int4", 32, 1, 16), bfloat16),
        (range(1, 3), True, False, None, np.float16),
        (range(4, 5), False, True, None, np.float16),
    ],
)
def test_our_experts_are_added_up_and_each_row_is_as_if_alone(back_end, ours, adds, weighs_input, rule, dtype):
    kernels, random = open_back_end(back_end), np.random.default_rng(0)
    rows, lone_rows = (150, 2) if interpreted(back_end) else (600, 8)  # an expert gets over a block
    shapes = MatrixShape(WIDTH, HIDDEN, len(ours), True, rule), MatrixShape(HIDDEN, WIDTH, len(ours), False, rule)
    ups, downs = ([random_matrix(random, shape, dtype) for _ in ours] for shape in shapes)
    up, down = (
        kernels.matrix(kernels.encode((stored for stored, _ in stack), shape), shape)
        for stack, shape in zip((ups, downs), shapes, strict=True)
    )
    x, before = random.normal(size=(2, rows, HIDDEN)).astype(np.float32)
    chosen, weights = random.random((rows, EXPERTS)).argsort()[:, :TOP_K], random.random((rows, TOP_K))

    expected = before.astype(np.float64) * adds
    for expert, (_, up_weights), (_, down_weights) in zip(ours, ups, downs, strict=True):
        weight = (weights * (chosen == expert)).sum(1, keepdims=True)
        gated = exact_matmul(x * weight if weighs_input else x, up_weights, shapes[0])
        expected += exact_matmul(gated, down_weights, shapes[1]) * (1 if weighs_input else weight)

    def run(part):
        out = rows_of(kernels, before[part] if adds else before[part] * np.nan)
        choices = rows_of(kernels, np.hstack((chosen, weights))[part])
        kernels.experts(rows_of(kernels, x[part]), choices, up, down, weighs_input, out, ours.start, adds)
        return on_host(out.data[:, 0])

    together = run(slice(None))
    np.testing.assert_allclose(together, expected, atol=3e-2 if back_end in ROUNDING else 2e-5)
    if back_end != "reference":
        for part in [*(slice(row, row + 1) for row in range(lone_rows)), slice(100, 131)]:
            np.testing.assert_array_equal(run(part), together[part])
