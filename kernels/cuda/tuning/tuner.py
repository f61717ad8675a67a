"""Decides which trials a forward pass still needs, runs them within a time limit, and agrees on the winners."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from signal import SIGHUP, SIGINT, SIGKILL, SIGTERM
from subprocess import CalledProcessError
from typing import Any, NoReturn

import msgspec
import structlog
import torch

from splitfire.errors import START_AGAIN, SplitfireError, summary_of
from splitfire.kernels.collectives import Peers
from splitfire.kernels.cuda.launcher import Dropped, Launcher
from splitfire.kernels.cuda.program import TUNED_ROWS, Graphs
from splitfire.kernels.cuda.tuning.cache import TuningCache, describe_platform
from splitfire.kernels.cuda.tuning.outcomes import WRONG, Key, Outcome, Outcomes, merged, ranked
from splitfire.kernels.cuda.tuning.problems import AllReduce, LatentPrefill, Library, Problem, Winner, Winners
from splitfire.kernels.cuda.tuning.trial import FEW_ROWS, Timer, Trial, time_on_gpu, time_on_host

OpenGraphs = Callable[[], Graphs] | None

_SAVE_WAIT_S = 1.0

log = structlog.get_logger()


@dataclass(frozen=True)
class Tuning:
    """A tuner's settings."""

    limit_s: float  # for looking for faster candidates, and waiting for other workers. With 0, it only reads the cache
    folder: Path | None = None  # None: the user's cache
    timer: Timer | None = None  # None: the device's own


@dataclass(frozen=True)
class _Case:
    """A problem at one number of rows."""

    problem: Problem
    rows: int
    candidates: Sequence[Any]
    reserve: Sequence[Any]  # the tiling of the smallest batches, which is tried only if no other keeps its bits

    def key(self, candidate: Any) -> Key:
        return self.problem.name, self.rows, str(candidate)

    def tried(self, outcomes: Outcomes) -> list[Outcome]:
        return [outcomes[key] for key in map(self.key, (*self.candidates, *self.reserve)) if key in outcomes]


class _Report(msgspec.Struct):
    """What a rank tells the others of its stage."""

    platform: str
    has_time: bool
    outcomes: list[Outcome]


class Tuner:
    def __init__(self, launcher: Launcher, tuning: Tuning, batch_invariant: bool) -> None:
        self.cache = TuningCache(describe_platform(launcher.device), tuning.folder)
        self.outcomes: Outcomes = {}  # this rank's own, and its cache's
        self._launcher, self._batch_invariant = launcher, batch_invariant
        self._timer = tuning.timer or (time_on_gpu if launcher.on_gpu else time_on_host)
        self._left_s, self._deadline_s, self._makes_trials = tuning.limit_s, 0.0, tuning.limit_s > 0
        self._open_graphs: OpenGraphs = None
        self._warned: set[tuple[str, str]] = set()

    def tune(self, problems: Sequence[Problem], open_graphs: OpenGraphs, peers: Peers | None, alone: bool) -> Winners:
        """Returns the winners for a forward pass. If it has collectives, all of its `peers` call this together.

        Ranks repeat some work, such as the router's, and must get the same bits from it. So candidates with bits of
        their own may win only on a rank that is `alone` in its stage, or once all have agreed on them.
        """
        self._deadline_s, self._open_graphs = time.monotonic() + self._left_s, open_graphs
        cases = self._cases(problems)
        self.outcomes |= self.cache.read()
        self._measure_alone([each for each in cases if not isinstance(each.problem, AllReduce)])
        outcomes, is_agreed = self.outcomes, alone
        if peers:
            outcomes, is_agreed = self._agree(peers, cases)
        self._left_s = self._deadline_s - time.monotonic()
        for name in dict.fromkeys(each.problem.name for each in cases):
            self._doubt_truth([each for each in cases if each.problem.name == name], outcomes)
        needs_same_bits = self._batch_invariant or not is_agreed
        winners = {(each.problem.name, each.rows): self._winner(each, outcomes, needs_same_bits) for each in cases}
        return lambda problem, rows: winners.get((problem.name, problem.trial_rows(rows)))

    def _cases(self, problems: Sequence[Problem]) -> list[_Case]:
        """Lists the distinct cases. Those of few rows come first, since decode's steps are the most frequent.

        An operation's parts come before it, so that its trials know which of their candidates are faulty.
        """
        distinct = {(each.name, each.out.row_set.capacity): each for each in problems}.values()
        sized = {(each.trial_rows(rows), each.name): each for each in distinct for rows in TUNED_ROWS}
        cases = []
        for (rows, _), problem in sorted(sized.items(), key=lambda item: (isinstance(item[1], LatentPrefill), item[0])):
            if own := problem.own_candidates(self._launcher, rows):
                libraries = () if self._batch_invariant else problem.libraries(rows)
                smallest = problem.own_candidates(self._launcher, FEW_ROWS)[:1]
                cases.append(_Case(problem, rows, (*own, *libraries), [each for each in smallest if each not in own]))
        return cases

    # Trials.

    def _measure_alone(self, cases: list[_Case]) -> None:
        if not (self._makes_trials and any(map(self._is_due, cases))):
            return
        started_s = time.monotonic()
        log.info("tuning the GPU kernels", cache=str(self.cache.path), limit_s=round(self._left_s))
        with self.cache.lock(self._deadline_s - started_s) as has_turn:
            self.outcomes |= self.cache.read()  # with what was found meanwhile
            for case in filter(self._is_due, cases):
                self._measure(case, has_turn, self._dropped(cases))
        if left := sum(map(self._is_unfinished, cases)):
            log.warning("some GPU kernels are not tuned yet, and the next start will go on", left=left, of=len(cases))
        log.info("tuned the GPU kernels", seconds=round(time.monotonic() - started_s, 1))

    def _is_due(self, case: _Case) -> bool:
        """Says whether a case needs a trial now. Even past the time limit, no candidate serves unchecked.

        That costs little, since the one that serves has to be compiled anyway.
        """
        return self._is_unfinished(case) and (self._has_time() or not self._has_passed(case, case.reserve))

    def _is_unfinished(self, case: _Case) -> bool:
        return any(True for _ in self._untried(case))

    def _has_passed(self, case: _Case, reserve: Sequence[Any] = ()) -> bool:
        """Says whether one of our own candidates may win, or one of `reserve`."""
        own = {str(each) for each in (*case.candidates, *reserve) if not isinstance(each, Library)}
        return any(each.candidate in own for each in ranked(case.tried(self.outcomes), self._batch_invariant))

    def _untried(self, case: _Case) -> Iterator[Any]:
        """Yields the candidates that need a trial. Whether the reserve does depends on the trials before it."""
        yield from (each for each in case.candidates if case.key(each) not in self.outcomes)
        if not self._has_passed(case):
            yield from (each for each in case.reserve if case.key(each) not in self.outcomes)

    def _dropped(self, cases: list[_Case]) -> Dropped:
        """Returns what a trial's other choices must avoid, so that no candidate is blamed for another."""
        tried = ((case.problem.choice, each) for case in cases for each in case.tried(self.outcomes))
        return frozenset((choice, each.candidate) for choice, each in tried if each.objection(self._batch_invariant))

    def _measure(self, case: _Case, has_turn: bool, dropped: Dropped) -> None:
        """Makes a case's trials. Without the turn, the GPU may be busy with another worker's, so no time is saved."""
        try:
            trial = Trial(self._launcher.without(dropped), case.problem, case.rows)
            if not self._find_truth(trial, case.problem, has_turn):
                return
            for candidate in self._untried(case):
                self._attempt(case.key(candidate), partial(self._run, trial, candidate), has_turn)
                if not self._is_due(case):
                    return
        except SplitfireError:
            raise
        except Exception as error:  # as when another process holds the memory. It is not recorded
            self._warn_once(case, "", "cannot tune a GPU kernel", summary_of(error))

    def _find_truth(self, trial: Trial, problem: Problem, has_turn: bool) -> bool:
        """Takes it from the first candidate for the smallest batches that has no fault, if there is one."""
        for candidate in problem.own_candidates(self._launcher, FEW_ROWS):
            key = (problem.name, problem.trial_rows(FEW_ROWS), str(candidate))
            if not self._is_faulty(key):
                self._attempt(key, partial(trial.take_truth, candidate), has_turn)
            if not self._is_faulty(key):
                return True
        return False

    def _is_faulty(self, key: Key) -> bool:
        return key in self.outcomes and bool(self.outcomes[key].fault)

    def _attempt(self, key: Key, run: Callable[[], Outcome | None], has_turn: bool) -> None:
        """Runs a candidate, and records any outcome. An error is its fault, unless the machine caused it."""
        stream = self._stream()
        try:
            outcome = run()
        except Exception as error:
            if _is_shortage(error) or _was_killed(error):
                raise
            outcome = Outcome(*key, fault=summary_of(error))
        if outcome is None:
            return
        self.outcomes[key] = outcome
        if has_turn:
            self.cache.add({key: outcome})
        if outcome.fault and not self._device_works(stream):
            is_saved, path = self.cache.read().get(key) == outcome, self.cache.path
            raise SplitfireError(
                f"the candidate {outcome.candidate} for {outcome.problem} left CUDA unusable in this process"
                f" ({outcome.fault}). "
                + (f"It is now dropped in {path}: {START_AGAIN}" if is_saved else f"{path} could not record that")
            )

    def _run(self, trial: Trial, candidate: Any) -> Outcome:
        return trial.run(candidate, self._timer, self._open_graphs() if self._open_graphs else None)

    def _has_time(self) -> bool:
        return time.monotonic() < self._deadline_s

    def _stream(self) -> torch.cuda.Stream | None:
        return torch.cuda.current_stream(self._launcher.device) if self._launcher.on_gpu else None

    def _device_works(self, stream: torch.cuda.Stream | None) -> bool:
        """Says whether the process can go on after a fault.

        A bad address fails every later call to CUDA. And if CUDA gives up a graph's capture, PyTorch neither leaves the
        capture's stream nor tells its allocator.
        """
        try:
            if stream is not None:
                stream.synchronize()
            return self._stream() == stream
        except RuntimeError:
            return False

    # Ranks.

    def _agree(self, peers: Peers, cases: list[_Case]) -> tuple[Outcomes, bool]:
        """Returns the same outcomes on every rank, and whether a library would give all of them the same bits.

        An all-reduce's trials come in between. They catch no error, since the other ranks would wait for this one.
        """
        reports = self._exchange(peers, cases)
        known = merged(each for report in reports for each in report.outcomes)
        found: Outcomes = {}
        for case in cases if all(report.has_time for report in reports) else ():
            untried = [each for each in case.candidates if case.key(each) not in known]
            if isinstance(case.problem, AllReduce) and untried:
                trial = Trial(self._launcher, case.problem, case.rows)
                found |= {case.key(each): self._run(trial, each) for each in untried}
        if found:
            self.outcomes |= found
            known = merged(each for report in self._exchange(peers, cases) for each in report.outcomes)
            with self.cache.lock(_SAVE_WAIT_S) as has_turn:
                if has_turn:
                    self.cache.add({key: known[key] for key in found})
        return known, len({report.platform for report in reports}) == 1

    def _exchange(self, peers: Peers, cases: list[_Case]) -> list[_Report]:
        """Gathers every rank's report, by way of the device, which is all that the peers connect."""
        own = [each for case in cases for each in case.tried(self.outcomes)]
        platform = f"{self.cache.platform} without {sorted(self._launcher.dropped)}"
        text, device = msgspec.json.encode(_Report(platform, self._has_time(), own)), self._launcher.device
        sizes = torch.zeros(peers.size, 1, dtype=torch.int32, device=device)
        peers.all_gather(torch.tensor([len(text)], dtype=torch.int32, device=device), sizes)
        texts = torch.zeros(peers.size, int(sizes.max()), dtype=torch.uint8, device=device)
        padded = bytearray(text.ljust(texts.shape[1]))
        peers.all_gather(torch.frombuffer(padded, dtype=torch.uint8).to(device), texts)
        return [msgspec.json.decode(row.tobytes(), type=_Report) for row in texts.cpu().numpy()]

    # Winners.

    def _doubt_truth(self, cases: list[_Case], outcomes: Outcomes) -> None:
        """Refuses a problem if several tilings contradict its truth, and none bears it out.

        The truth's own tiling has met the reference only at a smaller shape, so it may be the wrong one.
        """
        own = {str(each) for case in cases for each in case.candidates if not isinstance(each, Library)}
        tried = [each for case in cases for each in case.tried(outcomes) if each.candidate in own]
        right = {each.candidate for each in tried if not each.fault}
        wrong = {each.candidate for each in tried if each.fault.startswith(WRONG)} - right
        if len(right) == 1 and len(wrong) > 1:
            others = " and ".join(sorted(wrong))
            self._refuse(f"for {tried[0].problem} on this GPU, {right.pop()} disagrees with {others}")

    def _refuse(self, reason: str) -> NoReturn:
        """Forgets all faults too, since their cause may pass, and one that no tiling avoids is blamed on many."""
        with self.cache.lock(_SAVE_WAIT_S) as has_turn:
            if has_turn:
                self.cache.forget({key for key, each in self.outcomes.items() if each.fault})
        raise SplitfireError(reason)

    def _winner(self, case: _Case, outcomes: Outcomes, needs_same_bits: bool) -> Winner:
        needs_same_bits &= not isinstance(case.problem, AllReduce)  # whose trial demands them, if it is exact
        by_name, tried = {str(each): each for each in (*case.candidates, *case.reserve)}, case.tried(outcomes)
        own = [each for each in by_name.values() if not isinstance(each, Library)]
        for each in tried:
            if why := each.objection(self._batch_invariant and needs_same_bits):
                self._warn_once(case, each.candidate, "dropped a candidate for a GPU kernel", why)
        order = [by_name[each.candidate] for each in ranked(tried, needs_same_bits)]
        order += [each for each in own if case.key(each) not in outcomes]
        if not any(each in own for each in order):
            # The first in the list and not the fastest, so that all GPUs of this kind still agree with each other.
            order = [each for each in own if not outcomes[case.key(each)].fault]
            if not order:
                self._refuse(
                    f"every kernel for {case.problem.name} fails on this GPU at {case.rows} rows ({tried[0].fault})"
                )
            self._warn_once(case, "", "A RESULT'S LAST BITS WILL DEPEND ON THE BATCH", "no candidate keeps them")
        best = next(each for each in order if each in own)
        return Winner(best, order[0] if isinstance(order[0], Library) else None)

    def _warn_once(self, case: _Case, candidate: str, message: str, reason: str) -> None:
        if (subject := (message + case.problem.name, candidate)) not in self._warned:
            self._warned.add(subject)
            log.warning(message, problem=case.problem.name, rows=case.rows, candidate=candidate, reason=reason)


def _is_shortage(error: Exception) -> bool:
    """Says whether memory or disk ran out. Triton and cuBLAS raise a plain RuntimeError for that."""
    is_named = any(words in str(error) for words in ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED"))
    return is_named or isinstance(error, OSError | MemoryError | torch.OutOfMemoryError)


def _was_killed(error: BaseException) -> bool:
    """Says whether a compiler was stopped from outside, as by Ctrl-C or the OOM killer. Triton wraps that error."""
    if isinstance(error, CalledProcessError):
        return -error.returncode in (SIGHUP, SIGINT, SIGKILL, SIGTERM)
    return error.__context__ is not None and _was_killed(error.__context__)
