"""The real candidates in their trials and as winners: our tilings, the libraries, and what travels between ranks."""

import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16

from splitfire.config import KvCacheDtype, ParallelLayout
from splitfire.kernels.batch import Rows
from splitfire.kernels.checks.rig import Rig, batch_of, noise, read
from splitfire.kernels.collectives import ExpertSplit
from splitfire.kernels.cuda import cublas, eager, flash
from splitfire.kernels.cuda import layout as gpu_layout
from splitfire.kernels.cuda.tuning import problems, trial
from splitfire.kernels.cuda.tuning.outcomes import Outcome
from splitfire.kernels.cuda.tuning.tuner import Tuner, Tuning
from splitfire.kernels.integers import INT4, INT8
from splitfire.kernels.reference.backend import ReferenceKernels
from splitfire.kernels.shapes import SILU, Activation, MatrixShape, Quantisation, Routing
from splitfire.kv.spec import KvShape, Window
from support.gpu import DEVICE, PUBLISHED, SEQUENCES, STAND_INS, STEPS, TritonKernels, meta_rank
from support.native import ThreadPeers, on_host, rows_of

HALVES = (range(20), range(20, 48))


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def tuned(folder, favourite="", invariant=True, graphs=True):
    """A back end on which the candidate of this name is the fastest."""
    tuning = Tuning(600, folder, lambda run, key: 1.0 if key[2] == favourite else 2.0)
    return TritonKernels(DEVICE, graphs=graphs, batch_invariant=invariant, tuning=tuning)


def check_trials(kernels, *libraries):
    outcomes = kernels.tuner.outcomes.values()
    assert outcomes and not [each for each in outcomes if each.fault]
    assert {each.candidate for each in outcomes if not each.same_bits} == set(libraries)


def on_two_ranks(open_kernels, work):
    def run(peers):
        kernels = open_kernels()
        kernels.join(peers, 4, 48)
        try:
            return work(kernels, peers)
        except BaseException:
            peers.barrier.abort()
            raise

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(run, ThreadPeers.stage(2, False)))


@pytest.mark.parametrize(
    ("shape", "activation", "has_bias", "dtype"),
    [
        (MatrixShape(20, 40, 1, True), Activation("clamped_swiglu", 1.7, 2.0), True, bfloat16),
        (MatrixShape(20, 40, 1, True), SILU, True, np.float16),
        full(MatrixShape(70, 72), SILU, True, bfloat16),
        full(MatrixShape(20, 64, 1, True, Quantisation("int4", 32, 1, 16)), SILU, False, bfloat16),
        full(MatrixShape(24, 40, integers=INT4), SILU, False, bfloat16),
    ],
    ids=["gated", "fp16", "packed", "int4", "rotated"],
)
def test_cublas_and_every_tiling_pass_their_trials_and_cublas_then_serves(
    tmp_path, monkeypatch, shape, activation, has_bias, dtype
):
    def multiply(kernels):
        rig, rows = Rig(kernels), batch_of([range(20)]).tokens
        x, out, matrix = rig.noisy(1, rows, shape.inputs), rig.empty(rows, shape.outputs), rig.matrix(2, shape, dtype)
        bias = rig.constant(noise(3, shape.rows)) if has_bias else None
        kernels.capture(partial(kernels.linear, x, matrix, out, bias, activation))()
        return read(out)

    monkeypatch.setattr(cublas, "LEAST_ROWS_TO_UNPACK", 17)
    result = multiply(kernels := tuned(tmp_path, "cublas", invariant=False))
    check_trials(kernels, "cublas")
    np.testing.assert_allclose(result, multiply(ReferenceKernels(1)), atol=0.06, rtol=0.03)
    with mock.patch.object(cublas, "_multiply", wraps=cublas._multiply) as library:
        multiply(tuned(tmp_path))
        assert not library.called
        np.testing.assert_array_equal(multiply(tuned(tmp_path, invariant=False)), result)
        assert library.called


@pytest.fixture
def libraries(monkeypatch):
    """Lets them take any step with prefill. Without a GPU, a stand-in computes for both."""
    monkeypatch.setattr(eager, "LAYER_FLOPS", 0)
    if DEVICE != "cpu":
        yield ["pytorch", *["flash-attn"] * bool(problems.find_spec("flash_attn"))]
        return
    stand_in = SimpleNamespace(**runpy.run_path(STAND_INS / "flash_attn/__init__.py"))

    def operator(*arguments, scale, window_size_left, window_size_right):
        *operands, dropout, is_causal, _ = arguments
        window = (window_size_left, window_size_right)
        return stand_in.flash_attn_varlen_func(*operands, dropout, scale, is_causal, window), *[torch.empty(0)] * 4

    monkeypatch.setitem(sys.modules, "flash_attn", stand_in)
    monkeypatch.setattr(problems, "find_spec", lambda _: True)
    with torch.library._scoped_library("aten", "IMPL") as library:  # so PyTorch's own schema checks the call
        library.impl("_flash_attention_forward", operator, "CPU")
        yield ["pytorch", "flash-attn"]


@pytest.mark.parametrize(
    ("shape", "window", "suits"),
    [
        full(KvShape(2, 1, 16, 16, False), Window(10, False), True),
        full(KvShape(2, 2, 16, 16, False), Window(16, True), True),
        full(KvShape(2, 1, 16, 16, False), None, True),
        full(KvShape(2, 1, 16, 16, False, KvCacheDtype.INT8), None, False),
        full(KvShape(2, 1, 40, 32, True), None, False),
    ],
    ids=["sliding", "chunked", "full", "int8", "latent"],
)
def test_attentions_candidates_pass_their_trials_and_leave_the_models_kv_alone(
    tmp_path, libraries, shape, window, suits
):
    def attend(kernels):
        rig, runs = Rig(kernels), (range(2, 20), range(9, 10))
        written, rows = batch_of([range(run.stop) for run in runs]).tokens, batch_of(runs).tokens
        cache, keys = kernels.kv_cache(shape, 2), rig.noisy(1, written, shape.key_dim, shape.heads)
        cache.data.zero_()
        kernels.write_kv(cache, 1, keys, rig.noisy(2, written, shape.value_dim, shape.heads))
        queries, out = rig.noisy(3, rows, shape.key_dim, 2), rig.empty(rows, shape.value_dim, 2)
        step = kernels.capture(partial(kernels.attend, cache, 1, queries, 0.3, out, window))
        with mock.patch.object(flash.TorchAttention, "_compute", autospec=True, side_effect=compute) as library:
            step()
        return read(out), library.called

    compute = flash.TorchAttention._compute
    result, used_library = attend(kernels := tuned(tmp_path, "pytorch", invariant=False))
    check_trials(kernels, *libraries if suits else ())
    assert {each.problem.split()[0] for each in kernels.tuner.outcomes.values()} == {"prefill", "decode"}
    assert used_library == suits
    np.testing.assert_allclose(result, attend(ReferenceKernels(1))[0], atol=0.04)


@pytest.mark.full
@pytest.mark.parametrize("expert_parallel", [False, True])
def test_a_ranks_experts_pass_their_trials_without_its_peers_and_keep_their_bits(tmp_path, expert_parallel):
    split = ExpertSplit(expert_parallel, (range(1), range(1, 3)) if expert_parallel else HALVES, HALVES)

    def run(kernels, peers):
        rig, rows, own = Rig(kernels), batch_of([range(18)]).tokens, len(split.parts[peers.rank])
        count, outputs = (own, 48) if expert_parallel else (3, own)
        up, down = (rig.matrix(gated, MatrixShape(outputs, 48, count, gated)) for gated in (True, False))
        x, scores, choices, out = rig.noisy(1, rows, 48), rig.noisy(2, rows, 3), *map(partial(rig.empty, rows), (4, 48))

        def forward():
            kernels.route(scores, Routing(3, 2), None, choices)
            kernels.experts(x, choices, up, down, False, out, adds=False, split=split)
            kernels.all_gather(out, HALVES)

        kernels.capture(forward)()
        if kernels.tuner:
            check_trials(kernels)
        return read(out)

    untuned = on_two_ranks(partial(TritonKernels, DEVICE, graphs=False), run)
    np.testing.assert_array_equal(on_two_ranks(partial(tuned, tmp_path, graphs=False), run), untuned)


def test_rotated_experts_whose_columns_end_inside_a_tile_pass_their_trials(tmp_path):
    """Rotating in place spreads a rank's values over its peer's columns, where a trial wants zeros."""
    rig, rows = Rig(kernels := tuned(tmp_path, graphs=False)), batch_of([range(2)]).tokens
    up, down = (rig.matrix(1, MatrixShape(32, 64, 2, gated, integers=INT8)) for gated in (True, False))
    choices = rig.holding(rows, np.float32([[[0, 1]], [[1, 1]]]))
    kernels.capture(partial(kernels.experts, rig.noisy(2, rows, 64), choices, up, down, False, rig.empty(rows, 32)))
    check_trials(kernels)


@pytest.mark.parametrize("favourite", ["nccl", "gather-and-add"])
@pytest.mark.parametrize("invariant", [True, False])
def test_either_all_reduce_gives_every_rank_the_same_sum_in_any_rounds(tmp_path, monkeypatch, favourite, invariant):
    values = np.random.default_rng(0).normal(size=(2, 4, 50)).astype(np.float32)
    values[0, ::2] *= not invariant
    values[1, 1::2] *= not invariant
    monkeypatch.setattr(gpu_layout, "EXCHANGE_BYTES", 2 * 48 * 4)

    def add_up(kernels, peers):
        x = rows_of(kernels, values[peers.rank])
        step, x.row_set.count[0] = kernels.capture(partial(kernels.all_reduce, x.columns(0, 48))), 3
        with mock.patch.object(peers, "all_reduce", wraps=peers.all_reduce) as nccl:
            step()
        assert nccl.called == (favourite == "nccl")
        assert [each.fault for each in kernels.tuner.outcomes.values()] == ["", ""]
        np.testing.assert_array_equal(on_host(x.data[3, 0]), values[peers.rank, 3])
        np.testing.assert_array_equal(on_host(x.data[:, 0, 48:]), values[peers.rank, :, 48:])
        return read(x)[:, 0, :48]

    first, second = on_two_ranks(partial(tuned, tmp_path, favourite, invariant, graphs=False), add_up)
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first, values.sum(0)[:3, :48], atol=0 if invariant else 0.03, rtol=0)


def test_an_all_reduce_that_is_wrong_on_one_rank_is_dropped_on_both(tmp_path):
    def add_up(kernels, peers):
        real = peers.all_reduce
        peers.all_reduce = lambda values: (real(values), values.mul_(1 + peers.rank * 2**-20))
        x = rows_of(kernels, np.full((2, 48), peers.rank))
        kernels.capture(partial(kernels.all_reduce, x))()
        return read(x)

    for _ in ("tuning", "from the cache"):
        assert (np.array(on_two_ranks(partial(tuned, tmp_path, "nccl", graphs=False), add_up)) == 1).all()


@pytest.mark.parametrize(
    ("integers", "wire"), [(None, torch.bfloat16), (INT4, torch.float32)], ids=["plain", "rotated"]
)
def test_a_matmuls_inputs_travel_as_bf16_where_that_changes_no_bit(monkeypatch, integers, wire):
    values, shape = np.random.default_rng(0).normal(size=(3, 48)), MatrixShape(16, 48, integers=integers)
    monkeypatch.setattr(gpu_layout, "EXCHANGE_BYTES", 80)  # rounds of both rows and columns

    def project(kernels, peers=None):
        x, matrix = rows_of(kernels, values), Rig(kernels).matrix(1, shape)
        if peers:
            x.data[:, 0, HALVES[1 - peers.rank]] = 0
            with mock.patch.object(peers, "all_gather", wraps=peers.all_gather) as gather:
                kernels.all_gather(x, HALVES, matrix)
            assert {call.args[0].dtype for call in gather.call_args_list} == {wire}
        kernels.linear(x, matrix, out := Rows(kernels.zeros(3, 16), x.row_set))
        return read(out)

    open_kernels = partial(TritonKernels, DEVICE, graphs=False)
    np.testing.assert_array_equal(on_two_ranks(open_kernels, project), [project(open_kernels())] * 2)


def traffic_of(rank, runs):
    """Lists a step's collectives, each with its type and the values of one rank's part."""
    step, seen = rank.kernels.capture(rank.decoder.forward), []
    for name in ("all_gather", "all_to_all", "all_reduce"):
        setattr(rank.peers, name, lambda own, *_, name=name: seen.append((name, own.dtype, own.numel())))
    rank.fill(runs)
    step()
    return seen


def test_what_a_full_batch_of_llama_exchanges_in_each_mode():
    runs, rows, (bf16, fp32) = [(9, 1)] * SEQUENCES, SEQUENCES, (torch.bfloat16, torch.float32)
    summed, logits = ("all_reduce", bf16, rows * 4096), ("all_gather", fp32, rows * 16032)
    layer = [
        ("all_gather", dtype, rows * part) for dtype, part in [(bf16, 512), (fp32, 512), (bf16, 1792), (fp32, 512)]
    ]
    assert traffic_of(meta_rank("llama", layout=ParallelLayout(8)), runs) == [summed, *layer * 2, logits]
    rank = meta_rank("llama", layout=ParallelLayout(8, row_parallel=True))
    rank.kernels.batch_invariant = False
    assert traffic_of(rank, runs) == [*[summed] * 5, logits]


def test_kimis_logits_take_one_round_and_a_scaled_embedding_keeps_fp32():
    assert traffic_of(meta_rank("kimi"), [(9, 1)] * SEQUENCES)[-1][2] == SEQUENCES * 163_840 // 8
    assert traffic_of(meta_rank("gemma4", layout=ParallelLayout(2)), [(9, 1)])[0] == ("all_reduce", torch.float32, 2816)


@pytest.mark.parametrize("name", [each if each == "llama" else full(each) for each in PUBLISHED])
@pytest.mark.parametrize(("place", "invariant"), [(-1, False), full(-1, True), full(1, True)])
def test_any_winners_run_every_step_of_a_published_model_within_the_surveyed_memory(
    tmp_path, monkeypatch, name, place, invariant
):
    """On meta tensors, which have PyTorch check the libraries' calls. The winner changes with the size of the step."""

    def measure(tuner, cases):
        for case in cases:
            best = case.candidates[place % len(case.candidates) if case.rows != 256 else 0]
            for each in case.candidates:
                tuner.outcomes[case.key(each)] = Outcome(*case.key(each), float(each is not best), True)

    monkeypatch.setattr(Tuner, "_measure_alone", measure)
    monkeypatch.setattr(Tuner, "_agree", lambda tuner, *_: (tuner.outcomes, True))
    monkeypatch.setattr(problems, "find_spec", lambda _: None)
    rank = meta_rank(name, layout=replace(PUBLISHED[name][2], row_parallel=not invariant))
    kernels = rank.kernels
    kernels.batch_invariant, kernels.tuner = invariant, Tuner(kernels.launcher, Tuning(1, tmp_path), invariant)
    step = kernels.capture(rank.decoder.forward)
    for runs in STEPS:
        rank.fill(runs)
        step()
    assert invariant != ("finish_matmul" in {launch.kernel.__name__ for launch in kernels.launcher.recorded})


def test_the_gpus_timer_gives_the_median_of_a_fixed_number_of_runs_and_hides_the_hosts_time(monkeypatch):
    times, host_us, runs = iter([5, 0.003, 0.002, 0.004, 0.001, 0.003, 9, 0.003, 0.002]), [1e6, 120, *[10] * 7], []
    monkeypatch.setattr(trial, "time_on_host", lambda run, _: run() or host_us.pop(0))
    event = mock.create_autospec(torch.cuda.Event)
    event.return_value.elapsed_time.side_effect = lambda _: next(times)
    with mock.patch("torch.cuda.Event", event), mock.patch("torch.empty") as flushed:
        assert trial.time_on_gpu(lambda: runs.append(flushed.return_value.zero_.call_count), None) == 3
    assert np.diff(runs, prepend=0).tolist() == [1, 100, 3, *[1] * 6]
