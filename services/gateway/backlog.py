"""Keeps prefill from running so far ahead of decode that the store evicts KV before it has been fetched."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Protocol

# While a prompt waits in the store, those ahead of it are read and as many are written behind it. Both count as
# more recently used, so both must fit.
_STORE_SHARE = 0.5


class Entrant(Protocol):
    def on_room(self) -> None:
        """Its wait is over: it now holds room."""


class Backlog:
    """The prompts on their way from prefill to decode, and those that wait to set out, first come first served."""

    def __init__(self, store_bytes: Callable[[], int]) -> None:
        self._store_bytes = store_bytes
        self._held: dict[Entrant, int] = {}
        self._held_bytes = 0
        self._waiting: OrderedDict[Entrant, int] = OrderedDict()
        self._admitting = False

    def enter(self, entrant: Entrant, size_bytes: int) -> bool:
        """False if it must wait for `on_room`."""
        if entrant in self._held:
            return True
        if self._waiting or not self._fits(size_bytes):
            self._waiting[entrant] = size_bytes
            return False
        self._hold(entrant, size_bytes)
        return True

    def leave(self, entrant: Entrant) -> None:
        """Gives up its room, or its place in the queue."""
        self._waiting.pop(entrant, None)
        self._held_bytes -= self._held.pop(entrant, 0)
        self.admit()

    def admit(self) -> None:
        """Lets in those that now fit, as they may after a store has come or gone."""
        if self._admitting:  # from within on_room: a long queue of failures must not recurse
            return
        self._admitting = True
        try:
            while self._waiting and self._fits(next(iter(self._waiting.values()))):
                first, size_bytes = self._waiting.popitem(last=False)
                self._hold(first, size_bytes)
                first.on_room()
        finally:
            self._admitting = False

    def _fits(self, size_bytes: int) -> bool:
        store_bytes = self._store_bytes()
        # With the store gone, all may pass: they will go straight to decode.
        return not (self._held and store_bytes) or self._held_bytes + size_bytes <= _STORE_SHARE * store_bytes

    def _hold(self, entrant: Entrant, size_bytes: int) -> None:
        self._held[entrant] = size_bytes
        self._held_bytes += size_bytes
