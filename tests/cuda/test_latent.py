"""MLA prefill in the unabsorbed form, which only `--no-batch-invariant` allows."""

from collections import Counter
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from splitfire.config import KvCacheDtype, ParallelLayout
from splitfire.kernels.checks.rig import Rig, batch_of, read
from splitfire.kernels.cuda import eager, latent, program
from splitfire.kernels.cuda import layout as gpu_layout
from splitfire.kernels.cuda.launcher import Launcher
from splitfire.kernels.cuda.tuning import problems
from splitfire.kernels.cuda.tuning.tuner import Tuner, Tuning
from splitfire.kernels.latent import LatentCall
from splitfire.kernels.reference.backend import ReferenceKernels
from splitfire.kernels.shapes import MatrixShape
from splitfire.kv.spec import KvShape
from support.gpu import CONTEXT, DEVICE, SEQUENCES, TOKENS, FrozenLaunches, TritonKernels, Unabsorbing, meta_rank
from support.models import log_softmax, oracle_logprobs, random_tokens, save_random_model
from support.shards import logits_in_chunks, open_whole

HEADS, RANK, PLAIN, ROTARY, VALUE = 2, 40, 24, 8, 12


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.fixture
def launched(monkeypatch):
    """Counts the launches of each kernel. Runs of 8 rows count as long."""
    counts, launch = Counter(), Launcher.__call__

    def counting(self, kernel, *arguments, **options):
        counts[kernel.__name__] += 1
        launch(self, kernel, *arguments, **options)

    monkeypatch.setattr(Launcher, "__call__", counting)
    monkeypatch.setattr(latent, "LONG_ROWS", 8)
    return counts


def latent_call(kernels, runs, dtype=KvCacheDtype.AUTO):
    """Its buffers overlap as the layer's do."""
    rig, shape = Rig(kernels), KvShape(2, 1, RANK + ROTARY, RANK, True, dtype)
    written, rows = batch_of([range(run.stop) for run in runs]).tokens, batch_of(runs).tokens
    cache, keys = kernels.kv_cache(shape, rows.page_tables.size), rig.noisy(1, written, RANK + ROTARY)
    kernels.write_kv(cache, 1, keys, keys.columns(0, RANK))
    overlay, inner = rig.noisy(2, rows, HEADS * RANK), rig.empty(rows, HEADS * (RANK + ROTARY))
    queries, latent_queries = overlay.columns(0, HEADS * (PLAIN + ROTARY)).heads(HEADS), inner.heads(HEADS)
    stacks = rig.matrix(3, MatrixShape(RANK, PLAIN, HEADS)), rig.matrix(4, MatrixShape(VALUE, RANK, HEADS))
    kernels.linear(queries.columns(0, PLAIN), stacks[0], latent_queries.columns(0, RANK))
    latent_queries.data[:, :, RANK:] = queries.data[:, :, PLAIN:]
    results = overlay.heads(HEADS), inner.columns(0, HEADS * VALUE).heads(HEADS)
    return LatentCall(cache, 1, queries, latent_queries, *stacks, 0.3, *results)


def expected(runs, dtype=KvCacheDtype.AUTO):
    call = latent_call(kernels := ReferenceKernels(1), runs, dtype)
    kernels.attend(call.cache, 1, call.latent_queries, call.scale, call.attended)
    kernels.linear(call.attended, call.head_values, call.out)
    return read(call.out)


@pytest.mark.parametrize(
    ("layer_flops", "rounds", "dtype"),
    [(0, 3, "auto"), (1e9, 2, "auto"), full(0, 3, "int8"), full(0, 3, "fp8")],
)
def test_long_runs_among_others_get_the_references_results_in_one_round_or_several(
    monkeypatch, launched, layer_flops, rounds, dtype
):
    """The second long run has two rounds, and starts in the first of them. A graph leaves it absorbed."""
    runs, dtype = [range(9), range(40, 41), range(124, 134), range(3, 9)], KvCacheDtype(dtype)
    monkeypatch.setattr(latent, "round_slots", lambda *_: 128)
    monkeypatch.setattr(eager, "LAYER_FLOPS", layer_flops)
    monkeypatch.setattr(program, "BUCKETS", (64,))
    kernels = TritonKernels(DEVICE, batch_invariant=False)
    kernels.tuner, kernels.open_graphs = Unabsorbing(), lambda: SimpleNamespace(capture=lambda launch: launch)
    call = latent_call(kernels, runs, dtype)
    step = kernels.capture(partial(kernels.attend_latent, call))
    launched.clear()
    step()
    assert launched["expand_latents"] == launched["attend_expanded"] == rounds
    assert step.replays == bool(layer_flops)
    np.testing.assert_allclose(read(call.out), expected(runs, dtype), atol=0.02)


@pytest.mark.parametrize("is_wrong", [full(False), full(True)])
def test_the_tuner_checks_it_and_keeps_the_absorbed_form_if_it_is_wrong(tmp_path, monkeypatch, launched, is_wrong):
    if is_wrong:
        monkeypatch.setattr(latent, "_attend_long_runs", lambda *_: None)
    tuning, runs = Tuning(600, tmp_path, lambda _, key: 1.0 if key[2] == "unabsorbed" else 2.0), [range(5, 17)]
    kernels = TritonKernels(DEVICE, graphs=False, batch_invariant=False, tuning=tuning)
    call = latent_call(kernels, runs)
    step = kernels.capture(partial(kernels.attend_latent, call))
    launched.clear()
    step()
    faults = [(each.candidate, each.fault[:13]) for each in kernels.tuner.outcomes.values() if each.fault]
    assert faults == [("unabsorbed", "wrong results")] * is_wrong
    assert launched["attend_expanded"] == (not is_wrong)
    np.testing.assert_allclose(read(call.out), expected(runs), atol=0.03)  # 1% of the largest result


@pytest.mark.parametrize("part", ["prefill", "prefill's last bits", full("matmul")])
def test_a_default_tiling_that_is_dropped_is_not_held_against_the_form_that_uses_it(tmp_path, monkeypatch, part):
    kernels = TritonKernels(DEVICE, graphs=False, tuning=Tuning(1e-9, tmp_path, lambda *_: 1.0))
    runs = [range(2, 22 if part == "matmul" else 9)]
    call, launch, broken = latent_call(kernels, runs), Launcher.__call__, []

    def failing(self, kernel, grid, *arguments, **options):
        launch(self, kernel, grid, *arguments, **options)
        if part == "matmul":
            is_broken = arguments[0] is call.head_keys.data.parts[0] and options.get("TOKENS") == 32
        else:
            is_broken = kernel.__name__ == "attend_prefill" and options["LINES"] == 128
        if is_broken:
            broken.append(kernel)
            if "bits" not in part:
                raise RuntimeError("out of resource: shared memory")
            arguments[-3].mul_(1 + 2**-10)

    def forward():
        kernels.linear(call.queries.columns(0, PLAIN), call.head_keys, call.latent_queries.columns(0, RANK))
        kernels.attend_latent(call)

    monkeypatch.setattr(Launcher, "__call__", failing)
    kernels.capture(forward)()
    [dropped] = [each.problem for each in kernels.tuner.outcomes.values() if each.objection(needs_same_bits=True)]
    assert part.startswith(dropped.split()[0]) and len(broken) == (2 if "bits" in part else 1)
    np.testing.assert_allclose(read(call.out), expected(runs), atol=0.02)


@pytest.mark.parametrize("batch_invariant", [True, False])
def test_graphs_hold_all_of_kimis_steps_but_those_whose_attention_hides_their_launches(monkeypatch, batch_invariant):
    monkeypatch.setattr("support.gpu.CONTEXT", 32768)
    rank = meta_rank("kimi", layout=ParallelLayout(2))
    rank.kernels.batch_invariant, rank.kernels.open_graphs = batch_invariant, FrozenLaunches
    step, is_eager = rank.kernels.capture(rank.decoder.forward), []
    for runs in ([(0, 1025)], [(0, TOKENS)], [(32000, 1)] * SEQUENCES, [(6000, 1024)], [(16000, 1024)]):
        rank.fill(runs)
        before = step.eager_steps
        step()
        is_eager.append(step.eager_steps > before)
    assert is_eager == [False] * 4 + [not batch_invariant]


@pytest.mark.full
@pytest.mark.parametrize("name", ["deepseek", "deepseek-plain"])
def test_a_model_is_as_close_to_fp32_as_transformers_in_bf16(tmp_path, launched, name):
    folder, tokens = save_random_model(name, tmp_path, torch.bfloat16), random_tokens(24)
    kernels = TritonKernels(DEVICE, batch_invariant=False)
    kernels.tuner = Unabsorbing()
    ours, truth = (
        logits_in_chunks(open_whole(folder, kernels, 16), tokens, [10, 13, 1]),
        oracle_logprobs(folder, tokens),
    )
    assert launched["attend_expanded"]
    theirs = oracle_logprobs(folder, tokens, torch.bfloat16)
    assert np.median(np.abs(log_softmax(ours) - truth)) <= np.median(np.abs(theirs - truth))


@pytest.mark.parametrize("batch_invariant", [True, False])
def test_kimi_offers_it_only_without_batch_invariance_and_it_takes_no_more_memory(batch_invariant):
    rank, offered = meta_rank("kimi"), set()
    rank.kernels.batch_invariant = batch_invariant

    class Surveying(Unabsorbing):
        def tune(self, found, *_, **__):
            cases = Tuner(rank.kernels.launcher, Tuning(0), batch_invariant)._cases(found)
            offered.update(each for case in cases for each in case.candidates)
            return super().tune(found)

    rank.kernels.tuner = Surveying()
    step, recorded = rank.kernels.capture(rank.decoder.forward), rank.kernels.launcher.recorded
    rank.fill([(4096, TOKENS)])
    recorded.clear()
    step()
    assert (problems.UNABSORBED in offered) != batch_invariant
    # The last of its three layers attends only with the rows that need logits.
    assert [each.kernel.__name__ for each in recorded].count("attend_expanded") == (0 if batch_invariant else 2)
    assert step.step.size_bytes <= gpu_layout.scratch_bytes(rank.shard, TOKENS, SEQUENCES, CONTEXT)
