"""The process group of a worker's ranks: their links, their heartbeats, and the reports that they exchange.

Rank 0 has two links to every other rank. One carries the start-up's rounds and then the steps. The other has a thread
at each end, so that heartbeats and KV transfers get through however long a load or a step takes.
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

HEARTBEAT_INTERVAL_S = 0.5
HEARTBEAT_TIMEOUT_S = 6.0
LOADING_HEARTBEAT_TIMEOUT_S = 120.0  # importing a library from a cold disk stops every thread of a process
_EXIT_WAIT_S = 2.0

OnRefusal = Callable[[SplitfireError], None]

log = structlog.get_logger()


@dataclass(frozen=True)
class Member:
    """The links to another rank."""

    steps: Link
    notes: Link
    process: Popen[bytes] | None = None  # if this one started it


class ProcessGroup:
    """One rank's view of the process group. Losing a member ends this process.

    The driver, rank 0, has all other ranks as `members`. A worker rank has only the driver.
    """

    def __init__(self, rank: int, members: Mapping[int, Member], on_refusal: OnRefusal = lambda error: None) -> None:
        self.rank = rank
        self.members = members
        self.heartbeats = {other: RankPulse() for other in members}  # the latest of each
        self.own_heartbeat: Callable[[], RankPulse] = RankPulse
        self.on_transfer_note: Callable[[RankNote], None] = lambda note: None
        self.loading = True
        self.stopping = False  # this rank asks rank 0 to drain the worker
        self._on_refusal = on_refusal
        self._ending = threading.Lock()  # taken for good by the first thread that knows why the worker ends
        for other in members:
            threading.Thread(target=self._listen, args=(other,), name=f"rank-{other}", daemon=True).start()
        threading.Thread(target=self._send_heartbeats, name="rank-heartbeat", daemon=True).start()

    def exchange(self, report: RankReport) -> list[RankReport]:
        """Returns every rank's report, once all have given one. Raises if their settings differ."""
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
        """Sends a note to every member. One that is gone is left to the thread that listens to it."""
        for member in self.members.values():
            with suppress(OSError):
                member.notes.send(note)

    @contextmanager
    def delaying_connection_errors(self) -> Iterator[None]:
        """Delays a ConnectionError until the heartbeats have shown which rank was lost.

        When a rank dies, its peers' calls fail too. If they ended first, the log would name the wrong rank.
        """
        try:
            yield
        except ConnectionError:
            time.sleep(HEARTBEAT_TIMEOUT_S)
            raise

    def refuse(self, error: SplitfireError) -> NoReturn:
        """Has rank 0 report the error and end the worker."""
        self.tell(RankNote(refusal=str(error)))
        while True:
            signal.pause()

    def shut_down(self, gracefully: bool = True) -> None:
        """Ends the other ranks. It is rank 0's last call."""
        if self._ending.acquire(blocking=False):
            if gracefully:
                self.tell(RankNote(farewell=True))
            self._end_processes()

    def _send_heartbeats(self) -> None:
        while True:
            heartbeat = self.own_heartbeat()
            heartbeat.stopping = self.stopping
            self.tell(RankNote(pulse=heartbeat))
            time.sleep(HEARTBEAT_INTERVAL_S)

    def _listen(self, other: int) -> None:
        notes = self.members[other].notes

        def wait_for_bytes() -> None:
            # Missed heartbeats are counted rather than timed, so a pause of this process does not count.
            missed = 0
            while not notes.ready(HEARTBEAT_INTERVAL_S):
                missed += 1
                if missed * HEARTBEAT_INTERVAL_S >= (
                    LOADING_HEARTBEAT_TIMEOUT_S if self.loading else HEARTBEAT_TIMEOUT_S
                ):
                    self._lose(other, "is stopped or cut off")

        try:
            while True:
                self._handle(other, notes.receive(RankNote, wait_for_bytes))
        except OSError:
            self._lose(other, "has died")

    def _handle(self, other: int, note: RankNote) -> None:
        match note.WhichOneof("kind"):
            case "pulse":
                if note.pulse.stopping and not self.heartbeats[other].stopping:
                    os.kill(os.getpid(), signal.SIGTERM)
                self.heartbeats[other] = note.pulse
            case "farewell":
                os._exit(0)
            case "refusal":
                self._ending.acquire()
                self._end_processes()
                self._on_refusal(SplitfireError(f"rank {other}: {note.refusal}"))
                time.sleep(_EXIT_WAIT_S)
                os._exit(1)  # an ordinary exit waits for the threads of rank 0's own load
            case _:
                self.on_transfer_note(note)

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
