"""Every tiling of a matmul gives the same bits, and so does cutting a matrix into strips."""

from dataclasses import replace

import numpy as np
import pytest

from splitfire.kernels.checks.rig import Rig, batch_of, noise, read
from splitfire.kernels.cuda import layout as gpu_layout
from splitfire.kernels.cuda import matmul
from splitfire.kernels.cuda.tilings import MatmulTiling
from splitfire.kernels.reference.backend import ReferenceKernels
from splitfire.kernels.shapes import MatrixShape, Routing
from support.gpu import DEVICE, TritonKernels, meta_matrix
from support.gpu_candidates import FORMATS, ROWS, meta_stack

QUICK = ["packed", "int4-g32"]
each_format = pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.full) for name in FORMATS]
)


def picking(tiling, name="packed"):
    return TritonKernels(DEVICE, name != "bfloat16", graphs=False, pick=lambda *_: tiling)


def matrix_of(rig, name, *sizes):
    plain = {"dtype": np.dtype(name)} if name.startswith("float") else {}
    return rig.matrix(1, MatrixShape(*sizes, **FORMATS[name]), **plain)


def offered(name, rows):
    """The tilings of Llama 3's largest matrix."""
    return matmul.linear_tilings(TritonKernels(DEVICE).launcher, meta_stack(name, 14336, 4096, 1, True).data, rows)


@each_format
def test_every_tiling_gives_the_same_bits(monkeypatch, name):
    """The matrix has two splits, if the tiling takes them, and its rows and inputs end inside a tile."""
    monkeypatch.setattr(gpu_layout, "UNPACK_ROWS", 16)
    tilings = dict.fromkeys(each for rows in ROWS for each in offered(name, rows))
    assert {each.tokens for each in tilings} >= {16, 32, 64, 128}

    def multiply(kernels, inputs):
        rig, rows = Rig(kernels), batch_of([range(18)]).tokens
        x, out, bias = rig.noisy(2, rows, inputs), rig.empty(rows, 40), rig.constant(noise(3, 80))
        kernels.linear(x, matrix_of(rig, name, 40, inputs, 1, True), out, bias)
        return read(out)

    whole_groups = getattr(FORMATS[name].get("integers"), "super_group_inputs", 0)  # which a GGUF's rows must be
    for inputs, splits in ((768, True), (256, False)) if whole_groups else ((544, True), (96, False)):
        first, *others = (multiply(picking(each, name), inputs) for each in tilings if each.can_split or not splits)
        np.testing.assert_allclose(first, multiply(ReferenceKernels(1), inputs), atol=0.06, rtol=0.03)
        assert all(np.array_equal(each, first) for each in others)


@pytest.mark.parametrize("name", QUICK)
def test_unpacking_a_strip_at_a_time_changes_no_bit(monkeypatch, name):
    def multiply(tiling):
        rig, rows = Rig(picking(tiling)), batch_of([range(3)]).tokens
        out, bias = rig.empty(rows, 150), rig.constant(noise(3, 300))
        rig.kernels.linear(rig.noisy(2, rows, 96), matrix_of(rig, name, 150, 96, 1, True), out, bias)
        return read(out)

    for limit in ("UNPACK_ROWS", "_STRIP_BYTES", "_UNPACKED_BYTES_A_ROW"):
        monkeypatch.setattr(gpu_layout, limit, 1)
    assert gpu_layout.unpacked_rows(MatrixShape(150, 96, 1, True), 3) == 256
    fused = MatmulTiling(128, 16, 1, 3)
    np.testing.assert_array_equal(multiply(replace(fused, unpacks_first=True)), multiply(fused))


@pytest.mark.parametrize("name", ["bfloat16", pytest.param("int4-g32", marks=pytest.mark.full)])
def test_tall_tiles_and_strips_of_results_change_no_bit_of_experts(monkeypatch, name):
    def run(kernels):
        rig, rows = Rig(kernels), batch_of([range(18)]).tokens
        choices, out = rig.empty(rows, 4), rig.empty(rows, 288)
        kernels.route(rig.noisy(2, rows, 2), Routing(2, 2), None, choices)
        stacks = matrix_of(rig, name, 32, 32, 2, True), matrix_of(rig, name, 288, 32, 2)
        biases = rig.constant(noise(4, 2 * 64)), rig.constant(noise(5, 2 * 288))
        kernels.experts(rig.noisy(3, rows, 32), choices, *stacks, False, out, adds=False, biases=biases)
        return read(out)

    whole = run(picking(MatmulTiling(64, 16, 1, 3), name))
    np.testing.assert_allclose(whole, run(ReferenceKernels(1)), atol=0.06, rtol=0.03)
    monkeypatch.setattr(gpu_layout, "_STRIP_BYTES", 1)
    monkeypatch.setattr(gpu_layout, "_LEAST_RESULT_COLUMNS", 256)
    np.testing.assert_array_equal(run(picking(MatmulTiling(128, 128, 1, 3), name)), whole)


@pytest.mark.parametrize("gated", [False, True])
def test_a_bias_for_each_row_gives_a_row_what_that_bias_alone_would(gated):
    rig, rows = Rig(kernels := TritonKernels(DEVICE, graphs=False)), batch_of([range(3)]).tokens
    x, out, matrix = rig.noisy(2, rows, 64), rig.empty(rows, 40), rig.matrix(1, MatrixShape(40, 64, 1, gated))

    def multiply(bias):
        kernels.linear(x, matrix, out, rig.constant(bias))
        return read(out)

    biases = noise(3, 3, 40 << gated)
    np.testing.assert_array_equal(multiply(biases), [multiply(bias)[row] for row, bias in enumerate(biases)])


def test_chunks_of_a_prompt_and_busy_experts_get_large_tiles():
    launcher = TritonKernels("meta").launcher
    for shape in (MatrixShape(6144, 4096), MatrixShape(14336, 4096, 1, True), MatrixShape(4096, 14336)):
        for rows in (512, 2048, 8192):
            tiling = matmul.linear_tilings(launcher, meta_matrix(shape, "packed").data, rows)[0]
            assert min(tiling.height, tiling.tokens) >= 128
    up, down = meta_stack("int4-g32", 2048, 7168, 384, True).data, meta_stack("int4-g32", 7168, 2048, 384).data
    kimi = matmul.Experts(up, down, False, 0, None, None, None, None)
    assert [matmul.expert_tilings(launcher, kimi, rows, 8)[0].tokens for rows in (1, 2048, 8192)] == [16, 64, 128]
