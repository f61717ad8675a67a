"""A draft model's pages. It has a pool of its own, with the same prefix cache and windows as the target's."""

from dataclasses import dataclass, field

from splitfire.engine.sequence import Sequence
from splitfire.kv.block_pool import BlockPool
from splitfire.kv.keys import blocks_for
from splitfire.kv.manager import Pager
from splitfire.kv.spec import CacheGroup


@dataclass(eq=False, slots=True)
class Shadow:
    """A reply as the draft model has it."""

    sequence: Sequence  # shares the reply's list of tokens
    ahead: list[int] = field(default_factory=list)  # the guesses that have KV, from `sequence.computed` on

    @property
    def behind(self) -> int:
        """How many tokens it must compute to make its next guess."""
        return len(self.sequence.token_ids) - self.sequence.computed


class DraftCache:
    """Nothing is preempted: a reply that finds no pages gets no drafts."""

    def __init__(self, num_pages: int, groups: tuple[CacheGroup, ...]) -> None:
        self.pool = BlockPool(num_pages)
        self._pager = Pager(self.pool, groups)

    def open(self, target: Sequence) -> Shadow:
        sequence = Sequence(target.token_ids, target.chain_start, target.max_kv_tokens)
        self._pager.open(sequence)
        cached = self._pager.cached_position(sequence)
        self._pager.slide(sequence, cached)
        if self.reach(sequence, cached):
            sequence.computed = cached
        else:
            self._pager.slide(sequence, 0)
        return Shadow(sequence)

    def close(self, shadow: Shadow) -> None:
        self.pool.release(self._pager.close(shadow.sequence))

    def reach(self, sequence: Sequence, end: int) -> bool:
        """Gives it pages for the tokens before `end`, if there are enough."""
        if end <= sequence.room:
            return True
        blocks = blocks_for(end)
        slots = [slot for slot in self._pager.lacking(sequence, blocks) if slot[0] < blocks]
        if self._pager.cost(sequence, slots) > self.pool.free:
            return False
        self._pager.extend(sequence, slots)
        return True

    def advance(self, sequence: Sequence, tokens: int) -> None:
        """That many more of the reply's own tokens have their KV."""
        sequence.computed += tokens
        self._pager.fill(sequence, sequence.computed - tokens)

    def settle(self, shadow: Shadow) -> None:
        """Keeps the KV of the guesses that the reply has since made its own."""
        sequence, kept = shadow.sequence, 0
        most = min(len(shadow.ahead), shadow.behind - 1)
        while kept < most and shadow.ahead[kept] == sequence.token_ids[sequence.computed + kept]:
            kept += 1
        shadow.ahead.clear()
        self.advance(sequence, kept)
        self._pager.trim(sequence)
