"""The evidence that a reply kills workers. Any token from it wipes the record."""

from collections.abc import Container
from dataclasses import dataclass, replace

from splitfire.services.gateway.link import Loss

# After this many deaths, it runs alone.
SUSPECT_DEATHS = 2
# After this many more while it runs alone, it fails. Workers also die by chance, so one proves nothing.
GUILTY_DEATHS = 3


@dataclass(frozen=True)
class _Strike:
    loss: Loss
    alone: bool


class Blame:
    def __init__(self) -> None:
        self._strikes: dict[bytes, _Strike] = {}  # by the worker's instance id, since each can die only once
        self._stored_tokens = 0

    @property
    def suspect(self) -> bool:
        return sum(strike.loss.is_death for strike in self._strikes.values()) >= SUSPECT_DEATHS

    @property
    def guilty(self) -> bool:
        return sum(strike.alone and strike.loss.is_death for strike in self._strikes.values()) >= GUILTY_DEATHS

    def record(self, loss: Loss, alone: bool) -> None:
        self._strikes[loss.instance_id] = _Strike(loss, alone)

    def acquit(self, living: Container[bytes]) -> None:
        """A worker that answers again was only cut off."""
        self._strikes = {worker: strike for worker, strike in self._strikes.items() if worker not in living}

    def note_stored(self, tokens: int) -> None:
        """A long prompt that gets further each time is making progress, though it has no token yet."""
        if tokens > self._stored_tokens:
            self._strikes = {worker: replace(strike, alone=False) for worker, strike in self._strikes.items()}
        self._stored_tokens = tokens
