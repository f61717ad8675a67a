"""Rank 0: to the engine, it is the whole model."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace

from splitfire.config import WorkerConfig
from splitfire.distributed.communicators import rank_transport
from splitfire.distributed.launch import start_ranks
from splitfire.distributed.messages import add_draws, read_result, write_copy, write_plan
from splitfire.distributed.placement import Placement
from splitfire.distributed.process_group import OnRefusal, Team
from splitfire.distributed.stage import LINGER_S, StageRunner, load_stage
from splitfire.engine.plan import StepPlan
from splitfire.engine.policy import Policy
from splitfire.kernels.sampling import Draw, Drawn
from splitfire.kv.client.pages import Block
from splitfire.kv.client.transfers import Copier, Moved
from splitfire.loading.source import resolve_model
from splitfire.models.families import read_spec
from splitfire.planning.stages import cut_model
from splitfire.v1.ranks_pb2 import RankNote, RankResult
from splitfire.v1.status_pb2 import RankStatus


class LeadRunner(StageRunner):
    def begin(self) -> None:
        """Waits until every rank has loaded."""
        reports = self.report_loaded()
        self._loaded = [report.status for report in reports]
        self.reductions = "+".join(sorted({report.reductions for report in reports}))
        self._last_stage = (self.stages - 1) * self.shard.shape.tp  # its first rank
        self._in_flight: deque[Future[list[Drawn]]] = deque()
        if self.stages > 1:
            threading.Thread(target=self._collect, name="step-results", daemon=True).start()

    def submit(self, plan: StepPlan, draws: Sequence[Draw]) -> Future[list[Drawn]]:
        with self.team.awaiting_verdict():
            if self.stages == 1:
                self._broadcast(plan, draws)
                return super().submit(plan, draws)
            earlier = self._in_flight.copy()
            self._in_flight.append(future := Future[list[Drawn]]())
            self._broadcast(plan, draws)
            self.step(plan, draws)
        # The engine has another step for this stage as soon as an earlier one comes out of the pipeline.
        if not (earlier and wait([earlier[0]], LINGER_S).done):
            self.kernels.rest()
        return future

    def progress(self) -> int:
        return super().progress() + sum(pulse.progress for pulse in self.team.pulses.values())

    def rank_statuses(self) -> list[RankStatus]:
        statuses = [self.own_status()]
        for rank, loaded in enumerate(self._loaded[1:], 1):
            statuses.append(status := RankStatus(busy_seconds=self.team.pulses[rank].busy_seconds))
            status.MergeFrom(loaded)
        return statuses

    def close(self) -> None:
        self.team.disband()

    def _broadcast(self, plan: StepPlan, draws: Sequence[Draw]) -> None:
        step, first_to_draw = write_plan(plan), max(self._last_stage, 1)
        for rank, member in self.team.members.items():
            if rank == first_to_draw:
                add_draws(step, draws)
            member.steps.send(step)

    def _collect(self) -> None:
        results = self.team.members[self._last_stage].steps
        with suppress(OSError):  # the team ends the worker
            while True:
                drawn = read_result(results.receive(RankResult))
                self._in_flight.popleft().set_result(drawn)


class OtherRanks:
    """Has each of the other ranks move its slice of a copy."""

    def __init__(self, team: Team) -> None:
        self._team = team
        self._ids = itertools.count()
        self._waiting: dict[int, Callable[[Moved], None]] = {}
        team.on_copy_note = self._copied

    def copiers(self) -> list[Copier]:
        def copier(rank: int) -> Copier:
            def copy(blocks: list[Block], writes: bool, done: Callable[[Moved], None]) -> None:
                self._waiting[copy_id := next(self._ids)] = done
                with suppress(OSError):  # the team ends the worker
                    self._team.members[rank].notes.send(RankNote(copy=write_copy(copy_id, writes, blocks)))

            return copy

        return [copier(rank) for rank in self._team.members]

    def _copied(self, note: RankNote) -> None:
        self._waiting.pop(note.copied.id)(Moved(list(note.copied.missing), note.copied.tokens_sent))


def lead(config: WorkerConfig, policy: Policy, placement: Placement | None, on_refusal: OnRefusal) -> LeadRunner:
    """Starts or meets the other ranks, and loads the model on all."""
    rendezvous = None
    if placement:
        from splitfire.distributed.rendezvous import Rendezvous, gather_ranks  # imports torch

        rendezvous = Rendezvous.of_torchrun()
        members = gather_ranks(placement, rendezvous, config.security.cluster_token)
    else:
        # Whatever can be refused is refused before any process is started, and the model is fetched only once.
        rank_transport()
        cut_model(read_spec(resolve_model(config.model, config.revision, weights=False)), config.shape)
        config = replace(config, model=str(resolve_model(config.model, config.revision).absolute()), revision=None)
        members = start_ranks(config, policy)
    team = Team(0, members, on_refusal)
    try:
        with team.awaiting_verdict():
            runner = load_stage(LeadRunner, config, policy, team, rendezvous)
            runner.begin()
    except BaseException:
        team.disband(in_order=False)
        raise
    return runner
