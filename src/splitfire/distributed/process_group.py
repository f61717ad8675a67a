"""The ranks of one worker, as one of them sees them: who is alive, and what they agree on.

Rank 0 has two links to every other rank. One carries the start-up's rounds and then the steps. The other has a thread
at each end, so that pulses and KV copies get through however long a load or a step takes.
"""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from subprocess import Popen, TimeoutExpired
from typing import NoReturn

import structlog

from splitfire.distributed.link import Link
from splitfire.errors import ConfigError, SplitfireError
from splitfire.v1.ranks_pb2 import RankNote, RankPulse, RankReport, RankReports

PULSE_S = 0.5
SILENCE_S = 6.0
LOADING_SILENCE_S = 120.0  # importing a library from a cold disk stops every thread of a process
_EXIT_WAIT_S = 2.0

OnRefusal = Callable[[SplitfireError], None]

log = structlog.get_logger()


@dataclass(frozen=True)
class Member:
    """Another rank."""

    steps: Link
    notes: Link
    process: Popen[bytes] | None = None  # if this one started it


class Team:
    """`members` are all the other ranks for rank 0, and rank 0 for the others. Losing one ends this process."""

    def __init__(self, rank: int, members: Mapping[int, Member], on_refusal: OnRefusal = lambda error: None) -> None:
        self.rank = rank
        self.members = members
        self.pulses = {other: RankPulse() for other in members}  # the latest of each
        self.own_pulse: Callable[[], RankPulse] = RankPulse
        self.on_copy_note: Callable[[RankNote], None] = lambda note: None
        self.loading = True
        self.stopping = False  # this rank asks rank 0 to drain the worker
        self._on_refusal = on_refusal
        self._ending = threading.Lock()  # taken for good by the first thread that knows why the worker ends
        for other in members:
            threading.Thread(target=self._listen, args=(other,), name=f"rank-{other}", daemon=True).start()
        threading.Thread(target=self._beat, name="rank-pulse", daemon=True).start()

    def exchange(self, report: RankReport) -> list[RankReport]:
        """Every rank's report, once all have given one. Raises if their settings differ."""
        if self.rank:
            self.members[0].steps.send(report)
            return list(self.members[0].steps.receive(RankReports).reports)
        reports = [report, *(self.members[other].steps.receive(RankReport) for other in sorted(self.members))]
        for other, theirs in enumerate(reports):
            for name, ours in sorted(report.settings.items()):
                if (value := theirs.settings.get(name)) != ours:
                    raise ConfigError(f"ranks 0 and {other} differ in {name}: {ours} and {value}")
        for member in self.members.values():
            member.steps.send(RankReports(reports=reports))
        return reports

    def tell(self, note: RankNote) -> None:
        """A member that is gone is left to the thread that listens to it."""
        for member in self.members.values():
            with suppress(OSError):
                member.notes.send(note)

    @contextmanager
    def awaiting_verdict(self) -> Iterator[None]:
        """When a rank dies, its neighbours' calls fail too. They must not end first, and take the blame."""
        try:
            yield
        except ConnectionError:
            time.sleep(SILENCE_S)
            raise

    def refuse(self, error: SplitfireError) -> NoReturn:
        """Has rank 0 report the error and end the worker."""
        self.tell(RankNote(refusal=str(error)))
        while True:
            signal.pause()

    def disband(self, in_order: bool = True) -> None:
        """Rank 0's last call."""
        if self._ending.acquire(blocking=False):
            if in_order:
                self.tell(RankNote(farewell=True))
            self._end_processes()

    def _beat(self) -> None:
        while True:
            pulse = self.own_pulse()
            pulse.stopping = self.stopping
            self.tell(RankNote(pulse=pulse))
            time.sleep(PULSE_S)

    def _listen(self, other: int) -> None:
        notes = self.members[other].notes

        def wait_for_bytes() -> None:
            # Missed pulses are counted rather than timed, so that time in which this process stood still is no fault.
            missed = 0
            while not notes.ready(PULSE_S):
                missed += 1
                if missed * PULSE_S >= (LOADING_SILENCE_S if self.loading else SILENCE_S):
                    self._lose(other, "is stopped or cut off")

        try:
            while True:
                self._handle(other, notes.receive(RankNote, wait_for_bytes))
        except OSError:
            self._lose(other, "has died")

    def _handle(self, other: int, note: RankNote) -> None:
        match note.WhichOneof("kind"):
            case "pulse":
                if note.pulse.stopping and not self.pulses[other].stopping:
                    os.kill(os.getpid(), signal.SIGTERM)
                self.pulses[other] = note.pulse
            case "farewell":
                os._exit(0)
            case "refusal":
                self._ending.acquire()
                self._end_processes()
                self._on_refusal(SplitfireError(f"rank {other}: {note.refusal}"))
                time.sleep(_EXIT_WAIT_S)
                os._exit(1)  # an ordinary exit waits for the threads of rank 0's own load
            case _:
                self.on_copy_note(note)

    def _lose(self, other: int, how: str) -> NoReturn:
        self._ending.acquire()
        log.error(f"rank {other} {how}, so the worker ends")
        self._end_processes()
        os._exit(1)  # a step may be waiting for that rank inside native code

    def _end_processes(self) -> None:
        processes = [member.process for member in self.members.values() if member.process]
        for process in processes:
            process.kill()
        with suppress(TimeoutExpired):
            for process in processes:
                process.wait(_EXIT_WAIT_S)
