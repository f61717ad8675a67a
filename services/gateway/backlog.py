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

    def __init__(self, store_blocks: Callable[[], int]) -> None:
        self._store_blocks = store_blocks
        self._held: dict[Entrant, int] = {}
        self._held_blocks = 0
        self._waiting: OrderedDict[Entrant, int] = OrderedDict()
        self._admitting = False

    def enter(self, entrant: Entrant, blocks: int) -> bool:
        """False if it must wait for `on_room`."""
        if entrant in self._held:
            return True
        if self._waiting or not self._fits(blocks):
            self._waiting[entrant] = blocks
            return False
        self._hold(entrant, blocks)
        return True

    def leave(self, entrant: Entrant) -> None:
        """Gives up its room, or its place in the queue."""
        self._waiting.pop(entrant, None)
        self._held_blocks -= self._held.pop(entrant, 0)
        self.admit()

    def admit(self) -> None:
        """Lets in those that now fit, as they may after a store has come or gone."""
        if self._admitting:  # from within on_room: a long queue of failures must not recurse
            return
        self._admitting = True
        try:
            while self._waiting and self._fits(next(iter(self._waiting.values()))):
                first, blocks = self._waiting.popitem(last=False)
                self._hold(first, blocks)
                first.on_room()
        finally:
            self._admitting = False

    def _fits(self, blocks: int) -> bool:
        store_blocks = self._store_blocks()
        # With the store gone, all may pass: they will go straight to decode.
        return not (self._held and store_blocks) or self._held_blocks + blocks <= _STORE_SHARE * store_blocks

    def _hold(self, entrant: Entrant, blocks: int) -> None:
        self._held[entrant] = blocks
        self._held_blocks += blocks
