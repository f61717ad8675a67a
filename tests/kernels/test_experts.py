"""Routing and experts, against numpy in fp64."""

import numpy as np
import pytest

from splitfire.kernels.shapes import MatrixShape, Quantisation, Routing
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
@pytest.mark.parametrize(
    ("ours", "adds", "weighs_input", "rule"),
    [
        (range(EXPERTS), True, False, None),
        (range(2, 5), False, True, None),
        (range(5, 6), False, False, Quantisation("int4", 32, 1, 16)),
    ],
)
def test_our_experts_are_added_up_and_each_row_is_as_it_would_be_alone(back_end, ours, adds, weighs_input, rule):
    kernels, random = open_back_end(back_end), np.random.default_rng(0)
    rows, lone_rows = (150, 2) if interpreted(back_end) else (600, 8)  # an expert gets over a block
    shapes = MatrixShape(WIDTH, HIDDEN, len(ours), True, rule), MatrixShape(HIDDEN, WIDTH, len(ours), False, rule)
    ups, downs = ([random_matrix(random, shape) for _ in ours] for shape in shapes)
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
