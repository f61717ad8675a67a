"""Every candidate of every hot kernel: `races NAME` repeats those of one case, and `targets` and `sweep` time them.

The candidates and their trials are the tuner's. So each result is also held to the bits that a few rows get.
`checks SHARE SHARES` makes some of doctor's checks, so that their kernels compile on several cores.
"""

import sys
from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import torch
from gpu_bench import Bench
from gpu_cases import AttentionCase, ExpertsCase, LatentCase, MatmulCase, cases
from gpu_figures import record
from torch.nn.functional import linear, scaled_dot_product_attention

from splitfire.kernels.batch import Batch, Rows
from splitfire.kernels.checks.cases import CHECKS
from splitfire.kernels.checks.rig import Rig
from splitfire.kernels.checks.verdict import judge
from splitfire.kernels.cuda import latent
from splitfire.kernels.cuda.attention import AttentionCall, PagedAttention
from splitfire.kernels.cuda.matmul import Experts
from splitfire.kernels.cuda.tuning import problems
from splitfire.kernels.cuda.tuning.trial import FEW_ROWS, Trial, needs_host
from splitfire.kernels.latent import LatentCall
from splitfire.kernels.reference.backend import ReferenceKernels
from splitfire.kernels.shapes import SILU, MatrixShape
from splitfire.kv.keys import BLOCK_TOKENS, blocks_for

REPEATS, SEQUENCES = 3000, 256
RACED_ROWS = (1, 16, 64, 256, 1024, 2048)
DECODE_ROWS, PREFILL_ROWS = (1, 4, 16), (2048, 8192)
SWEPT_ROWS = (16, 2048, 1, 128, 512, 64, 256, 1024, 8192, 4, 32, 4096)  # the most telling first
OTHERS_KERNELS = (problems.CUBLAS, problems.PYTORCH, problems.FLASH_ATTN)
BANDWIDTH_TARGET, DECODE_TARGET, PREFILL_TARGET = 0.8, 1.1, 0.9


class WholeContext:
    """The tuner's trials of attention have a short context. These have all that their page tables cover."""

    @property
    def context_tokens(self):
        return self.out.row_set.page_tables.shape[1] * BLOCK_TOKENS


class Decode(WholeContext, problems.Decode):
    pass


class Prefill(WholeContext, problems.Prefill):
    pass


@dataclass(frozen=True)
class Work:
    """A case at one size."""

    label: str
    problem: problems.Problem
    rows: int
    size_bytes: float  # that it must read
    flops: float
    theirs: object = None  # makes a function that launches PyTorch's kernel on dense inputs of the same sizes

    def candidates(self, bench):
        own = self.problem.own_candidates(bench.kernels.launcher, self.rows)
        return (*own, *self.problem.libraries(self.rows))


def rows_of(width, heads=1, tokens=1):
    """Returns the pattern for a trial's rows, which takes no memory."""
    row_set = Batch(max(SWEPT_ROWS), 1, SEQUENCES, blocks_for(tokens)).tokens
    return Rows(torch.empty(row_set.capacity, heads, width, device="meta"), row_set)


def works(bench, name, case, sizes):
    """Yields the case at these numbers of rows. Attention has sizes of its own."""
    kinds = {MatmulCase: matmuls, ExpertsCase: experts, AttentionCase: attention, LatentCase: latent_forms}
    return kinds[type(case)](bench, name, case, sizes)


def matmuls(bench, name, case, sizes):
    shape = case.shape
    x, out, stack = rows_of(shape.inputs), rows_of(shape.outputs), bench.matrix(shape, case.plain).data
    size_bytes = bench.kernels.storage.matrix_bytes(shape) if not case.plain else stack.parts[0].nbytes

    def cublas(rows):
        return partial(linear, bench.normal(rows, shape.inputs), bench.normal(shape.rows, shape.inputs))

    for rows in sizes:
        problem, flops = problems.Matmul(x, stack, out, None, SILU), 2 * rows * shape.rows * shape.inputs
        yield Work(f"{name}, {rows} rows", problem, rows, size_bytes, flops, partial(cublas, rows))


def experts(bench, name, case, sizes):
    up, top_k = case.up, case.top_k
    stacks = Experts(bench.matrix(up).data, bench.matrix(case.down).data, False, 0, None, None, SILU, None)
    x, choices, out = (rows_of(width) for width in (up.inputs, 2 * top_k, up.inputs))
    problem = problems.RoutedExperts(x, choices, stacks, out, False, up.count)
    all_bytes = sum(map(bench.kernels.storage.matrix_bytes, (up, case.down)))
    for rows in sizes:
        chosen = 1 - (1 - top_k / up.count) ** max(rows - 1, 1)  # on average. A trial's last row is dead
        yield Work(f"{name}, {rows} rows", problem, rows, chosen * all_bytes, 6 * rows * top_k * up.outputs * up.inputs)


def attention(bench, name, case, _):
    shape, heads = case.shape, case.heads
    cache, token_bytes = bench.kernels.kv_cache(shape, 1), shape.heads * shape.token_bytes(2)
    key_flops = 2 * heads * (shape.key_dim + shape.value_dim)

    def problem(kind, tokens):
        queries, out = (rows_of(width, heads, tokens) for width in (shape.key_dim, shape.value_dim))
        return kind(AttentionCall(cache, 0, queries, shape.key_dim**-0.5, out, None, None, None), PagedAttention())

    def pytorch(sequences, rows, tokens):
        queries = bench.normal(sequences, heads, rows, shape.key_dim)
        keys, values = bench.normal(2, sequences, shape.heads, tokens, shape.key_dim)
        return partial(scaled_dot_product_attention, queries, keys, values, is_causal=rows > 1, enable_gqa=True)

    def theirs(*sizes):
        return None if shape.values_in_keys else partial(pytorch, *sizes)

    for count, tokens in case.decodes:
        keys = sum(range(tokens, tokens - count + 1, -1))  # a trial's sequences get shorter, and the last is dead
        sizes = (keys * token_bytes, keys * key_flops, theirs(count - 1, 1, keys // (count - 1)))
        yield Work(f"{name}, decode, {count} x {tokens}", problem(Decode, tokens), count, *sizes)
    for tokens in case.prefills:
        sizes = (tokens * token_bytes, tokens**2 // 2 * key_flops, theirs(1, tokens, tokens))
        yield Work(f"{name}, prefill, {tokens}", problem(Prefill, tokens), tokens, *sizes)


def latent_forms(bench, name, case, _):
    """Its FLOPs are the unabsorbed form's, which are the fewest, so the two forms' rates compare as their times do."""
    shape, heads, tokens = case.shape, case.heads, case.tokens
    rank, query_dim = shape.value_dim, case.head_dim + shape.key_dim - shape.value_dim
    queries, latent_queries, attended, out = (
        rows_of(width, heads, tokens) for width in (query_dim, shape.key_dim, rank, case.head_dim)
    )
    stacks = (bench.matrix(MatrixShape(*sizes, heads)) for sizes in ((rank, case.head_dim), (case.head_dim, rank)))
    cache = bench.kernels.kv_cache(shape, 1)
    problem = problems.LatentPrefill(
        LatentCall(cache, 0, queries, latent_queries, *stacks, query_dim**-0.5, attended, out)
    )
    if bench.tiny:
        latent.LONG_ROWS = 8
    for rows in (tokens // 2, tokens):
        flops = rows * (2 * tokens - rows) * heads * (query_dim + case.head_dim)
        yield Work(f"{name}, {rows} rows at {tokens}", problem, rows, tokens * shape.token_bytes(2), flops)


class Race(Trial):
    """A trial that repeats a candidate in place of timing it."""

    def differing_runs(self, repeats, again, _):
        """Counts on the device, so that the runs follow each other closely."""
        out = self._sample.out.data
        first, count = out.view(torch.int32).clone(), torch.zeros((), dtype=torch.int32, device=out.device)
        for _ in range(repeats):
            self._sample.reset()
            again()
            count += (out.view(torch.int32) != first).any()
        return int(count)


def open_trial(kind, bench, work):
    trial = kind(bench.kernels.launcher, work.problem, work.rows)
    trial.take_truth(work.problem.own_candidates(bench.kernels.launcher, FEW_ROWS)[0])
    return trial


class Faults:
    """Reports each fault at once, and goes on: the other candidates are still worth trying."""

    def __init__(self):
        self.count = 0

    def add(self, label, candidate, cause):
        self.count += 1
        print(f"FAILED {label}, {candidate}: {cause}", flush=True)

    def run(self, work, trial, candidate, timer, graphs=None):
        """Returns what the timer gave, or None if the candidate is wrong."""
        try:
            outcome = trial.run(candidate, timer, graphs)
        except Exception as error:
            return self.add(work.label, candidate, f"{type(error).__name__}: {str(error)[-600:]}")
        if cause := outcome.objection(not isinstance(candidate, problems.Library)):
            return self.add(work.label, candidate, cause)
        return outcome.microseconds


def checks(bench, faults, share, shares):
    """Takes a worker's own checks first. A tiling that has to be dropped is a fault here, though not to doctor."""
    rig, reference = Rig(bench.kernels), Rig(ReferenceKernels(1))
    own = sorted(CHECKS, key=lambda check: not check.quick)[int(share) :: int(shares)]
    for check in own[: 1 if bench.tiny else None]:
        verdict = judge(check, rig, check.run(reference))
        if verdict.dropped or not verdict.passed:
            faults.add(check.name, "against the reference", verdict.detail)


def races(bench, faults, name):
    """Repeats each candidate at the first size that offers it, and runs it a few times at the others."""
    targets, others = cases(bench.tiny)
    seen, runs, open_graphs = set(), 0, bench.kernels.open_graphs
    for work in works(bench, name, (targets | others)[name], (2,) if bench.tiny else RACED_ROWS):
        if work.rows > RACED_ROWS[-1]:
            continue  # other jobs need the GPU's memory too
        race = open_trial(Race, bench, work)
        for candidate in work.candidates(bench)[: 2 if bench.tiny else None]:
            is_new = (key := (work.problem.choice, str(candidate))) not in seen
            seen.add(key)
            repeats = 1 if bench.tiny else REPEATS if is_new and candidate not in OTHERS_KERNELS else 10
            timer, runs = partial(race.differing_runs, repeats), runs + repeats
            if differing := faults.run(work, race, candidate, timer, open_graphs and open_graphs()):
                faults.add(
                    work.label, candidate, f"{differing} of {repeats} runs differ from the first, which means a race"
                )
    record(f"{name}, runs", runs, candidates=len(seen))


def measure(bench, faults, work):
    """Records every candidate's time. Returns that of our fastest, which the tuner would pick, and PyTorch's."""
    trial, times, own = open_trial(Trial, bench, work), {}, []
    for candidate in work.candidates(bench)[: 1 if bench.tiny else None]:
        is_library = isinstance(candidate, problems.Library)
        graphed = not needs_host(candidate)
        if time_us := faults.run(
            work, trial, candidate, lambda run, _, graphed=graphed: bench.microseconds(run, graphed)
        ):
            times[str(candidate)] = round(time_us, 2)
            own += [time_us] * (not is_library)
    ours_us, theirs_us = min(own, default=torch.inf), work.theirs and bench.microseconds(work.theirs())
    rates = {
        "of_bandwidth": round(1e6 * work.size_bytes / ours_us / bench.rated_bytes_per_s, 3),
        "tflops": round(work.flops / ours_us / 1e6, 1),
        "over_pytorch": theirs_us and round(theirs_us / ours_us, 3),
        "gain_without_batch_invariance": round(ours_us / min(times.values(), default=ours_us), 3),
    }
    if own:
        record(work.label, ours_us, "us", **rates, candidates=times)
    return ours_us, theirs_us, rates


def targets(bench, faults):
    layer, (decode_rows, prefill_rows) = defaultdict(list), ((2,), (20,)) if bench.tiny else (DECODE_ROWS, PREFILL_ROWS)
    for name, case in cases(bench.tiny)[0].items():
        for work in works(bench, name, case, decode_rows + prefill_rows):
            *times_us, rates = measure(bench, faults, work)
            if isinstance(work.problem, Decode):
                record(work.label, rates["of_bandwidth"], "of the rated bandwidth", BANDWIDTH_TARGET)
            elif isinstance(work.problem, Prefill):
                record(work.label, rates["over_pytorch"], "x PyTorch's speed", PREFILL_TARGET)
            else:
                layer[work.rows].append(times_us)
    for rows, times_us in layer.items():
        ours_us, theirs_us = map(sum, zip(*times_us, strict=True))
        target = DECODE_TARGET if rows in decode_rows else PREFILL_TARGET
        record(f"a layer's packed matmuls, {rows} rows", theirs_us / ours_us, "x cuBLAS's speed", target)


def sweep(bench, faults):
    """Takes every case at one size before any at the next, so that an early end leaves no format unmeasured."""
    (targets, others), sizes = cases(bench.tiny), (2,) if bench.tiny else SWEPT_ROWS
    chosen = {name: targets[name] for name in ("packed down", "packed up")} | others
    queues = [works(bench, name, case, sizes) for name, case in chosen.items()]
    for turn in range(len(SWEPT_ROWS)):
        for work in filter(None, (next(queue, None) for queue in queues)):
            rates = measure(bench, faults, work)[2]
            if turn < 2 or isinstance(work.problem, Prefill):
                is_decode = isinstance(work.problem, Decode) or work.rows <= DECODE_ROWS[-1]
                figure = (rates["of_bandwidth"], "of the bandwidth") if is_decode else (rates["tflops"], "TFLOP/s")
                record(work.label, *figure, headline=True)


def main():
    action, *arguments = (each for each in sys.argv[1:] if each != "--tiny")
    faults = Faults()
    actions = {"checks": checks, "races": races, "targets": targets, "sweep": sweep}
    actions[action](Bench("--tiny" in sys.argv), faults, *arguments)
    sys.exit(1 if faults.count else 0)


if __name__ == "__main__":
    main()
