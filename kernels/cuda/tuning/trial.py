"""Runs candidates on random rows, holds their results to those of small batches, and times them."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from splitfire.kernels.batch import Batch
from splitfire.kernels.cuda.launcher import Launcher
from splitfire.kernels.cuda.program import TUNED_ROWS, Graphs, Program
from splitfire.kernels.cuda.step import Step
from splitfire.kernels.cuda.tuning.outcomes import WRONG, Key, Outcome
from splitfire.kernels.cuda.tuning.problems import AllReduce, Library, Noise, Problem, Winner, launch

Timer = Callable[[Callable[[], None], Key], float]  # calls a function a fixed number of times, and gives microseconds

FEW_ROWS = TUNED_ROWS[0]
# Among millions of results, MLA's two forms differ by up to 4.5% in one value, and by 0.6% in all.
_TOLERANCE, _RMS_TOLERANCE = 0.1, 0.02
_REPEATS = 9
_FLUSHED_BYTES = 256 << 20  # several times any L2 cache
_FLUSH_S, _MOST_FLUSHES = 50e-6, 100  # no GPU takes less for one


class Trial:
    """One problem at one number of rows.

    A row's truth is what it gets in a batch of a few rows, from the kernel that a worker checks against the reference
    as it starts. So a candidate that matches it bit for bit gives a request the same answer in any batch.
    Call `take_truth` before `run`, unless the problem is an all-reduce, whose truth is known.
    """

    def __init__(self, launcher: Launcher, problem: Problem, rows: int) -> None:
        self._launcher, self._rows, self._name = launcher, rows, problem.name
        self._sample = problem.sample(rows, Noise(launcher))
        self._live = max(rows - 1, 1)  # a kernel must also leave a dead row alone
        self._sample.out.row_set.count[0] = self._live
        self._truth = torch.full_like(self._sample.out.data, torch.nan)
        if isinstance(self._sample, AllReduce):
            assert self._sample.total is not None
            self._truth[: self._live] = self._sample.total[: self._live]
        launcher.wait()  # or a fault here would be blamed on a candidate

    def take_truth(self, candidate: Any) -> None:
        """Computes the live rows a few at a time, each as a sequence of its own, as decode would."""
        whole = self._sample.out.row_set
        row_set = Batch(FEW_ROWS, 1, FEW_ROWS, whole.page_tables.shape[1]).tokens
        row_set.sequences[:] = range(FEW_ROWS)
        small = self._sample.over(row_set, Noise(self._launcher))
        step = self._program(small, candidate)
        for start in range(0, self._live, FEW_ROWS):
            row_set.count[0] = count = min(FEW_ROWS, self._live - start)
            rows = slice(start, start + count)
            row_set.positions[:count] = whole.positions[rows]
            row_set.page_tables[:count] = whole.page_tables[whole.sequences[rows]]
            for target, source in zip(small.inputs, self._sample.inputs, strict=True):
                target.data[:count] = source.data[rows]
            step.step.clear_scratch()
            step()
            self._truth[rows] = small.out.data[:count]
        self._launcher.wait()

    def run(self, candidate: Any, timer: Timer, graphs: Graphs | None) -> Outcome:
        """Checks a candidate's first run, and its last timed one, which is replayed from a graph if a step would be."""
        sample, key = self._sample, (self._name, self._rows, str(candidate))
        step = self._program(sample, candidate)
        sample.reset()
        step()
        errors = [self._error()]
        again = graphs.capture(step.launch) if graphs and not needs_host(candidate) else step.launch
        microseconds = timer(again, key)
        sample.reset()
        step.step.clear_scratch()  # whose zeros stand for what peers would send
        again()
        errors.append(self._error())
        allowed = 0.0 if isinstance(sample, AllReduce) and sample.is_exact else _TOLERANCE
        if wrong := [each for each in errors if each is not None and not each <= allowed]:
            return Outcome(*key, fault=f"{WRONG} (error {wrong[0]:.1e}, of {allowed:.0e} allowed)")
        return Outcome(*key, microseconds, errors == [None, None] and not isinstance(candidate, Library))

    def _error(self) -> float | None:
        """Returns None for the same bits, and otherwise the worst relative error. That is NaN for a misplaced write.

        A value's error is relative to its size plus the RMS of its line, or of all results if that is larger.
        """
        found, truth, live = self._sample.out.data, self._truth, self._live
        if not found[live:].isnan().all():
            return torch.nan
        if torch.equal(found[:live].view(torch.int32), truth[:live].view(torch.int32)):
            return None
        errors, squares = (found[:live] - truth[:live]).abs_(), truth[:live].square().mean(2, keepdim=True)
        overall = errors.square().mean().div_(squares.mean()).sqrt_() * (_TOLERANCE / _RMS_TOLERANCE)
        scale = truth[:live].abs().add_(squares.clamp(min=squares.mean()).sqrt_())
        return float(torch.maximum(errors.div_(scale).max(), overall))

    def _program(self, problem: Problem, candidate: Any) -> Program:
        step, winner = Step(self._launcher, 0), Winner(candidate)
        if isinstance(candidate, Library):
            winner = Winner(problem.own_candidates(self._launcher, self._rows)[0], candidate)

        def forward() -> None:
            step.begin_operation()
            launch(step, [problem], lambda *_: winner)

        result = Program(step, forward)
        step.clear_scratch()
        return result


def needs_host(candidate: Any) -> bool:
    return isinstance(candidate, Library) and candidate.needs_host


def time_on_gpu(run: Callable[[], None], key: Key) -> float:
    """Returns the median time from a cold L2 cache, as a step finds its weights.

    The GPU is kept busy for as long as the host takes to launch, which a long step hides too.
    Triton's own timer repeats as often as fits in a given time, so the ranks of a collective would fall out of step.
    """
    flushed, spans = torch.empty(_FLUSHED_BYTES, dtype=torch.uint8, device="cuda"), []
    host_s = 0.0
    for _repeat in range(_REPEATS):
        start, end = (torch.cuda.Event(enable_timing=True) for _end in range(2))  # type: ignore[no-untyped-call]
        for _flush in range(min(1 + int(host_s / _FLUSH_S), _MOST_FLUSHES)):
            flushed.zero_()
        start.record()
        host_s = time_on_host(run, key) / 1e6
        end.record()
        spans.append((start, end))
    end.synchronize()
    return 1000 * float(statistics.median(start.elapsed_time(end) for start, end in spans))


def time_on_host(run: Callable[[], None], _: Key) -> float:
    """Times one run by the host's clock. In Triton's interpreter, that serves to rehearse the tuner."""
    started_s = time.perf_counter()
    run()
    return 1e6 * (time.perf_counter() - started_s)
