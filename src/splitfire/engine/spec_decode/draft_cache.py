"""A draft model's KV cache. It has pools of its own, with the same prefix cache and windows as the target's."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from splitfire.kv.keys import BLOCK_TOKENS, blocks_for
from splitfire.kv.manager import KVCacheManager, PageRequest, SequenceCache
from splitfire.kv.spec import CacheGroup


@dataclass(eq=False, slots=True)
class DraftSequence:
    """A sequence as the draft model has it."""

    cache: SequenceCache  # shares the target sequence's list of tokens
    computed: int = 0
    ahead: list[int] = field(default_factory=list)  # the draft tokens that have KV, from `computed` on

    @property
    def behind(self) -> int:
        """The number of tokens that the draft model must compute before it can propose the sequence's next token."""
        return len(self.cache.token_ids) - self.computed

    @property
    def shareable_blocks(self) -> int:
        return (len(self.cache.token_ids) - 1) // BLOCK_TOKENS


class DraftCache:
    """The draft model's KV cache. Nothing is preempted: a sequence that finds no pages gets no drafts."""

    def __init__(self, groups: Sequence[CacheGroup], pool_pages: Sequence[int]) -> None:
        self.manager = KVCacheManager(groups, pool_pages)

    def open(self, target: SequenceCache) -> DraftSequence:
        own = DraftSequence(cache := SequenceCache(target.token_ids, target.chain_start, target.max_kv_tokens))
        self.manager.open(cache)
        cached = self.manager.cached_position(cache, 0, own.shareable_blocks)
        self.manager.slide(cache, cached)
        if self.reach(own, cached):
            own.computed = cached
        else:
            self.manager.slide(cache, 0)
        return own

    def close(self, own: DraftSequence) -> None:
        self.manager.close(own.cache)

    def reach(self, own: DraftSequence, end: int) -> bool:
        """Gives a sequence pages for the tokens before `end`. Returns False if there are too few."""
        if end <= own.cache.allocated_tokens:
            return True
        blocks = blocks_for(end)
        missing = self.manager.missing_blocks(own.cache, len(own.cache.token_ids), blocks)
        request = PageRequest([pair for pair in missing if pair[0] < blocks], own.shareable_blocks)
        if fits := self.manager.fits(own.cache, request):
            self.manager.allocate(own.cache, request)
        return fits

    def advance(self, own: DraftSequence, tokens: int) -> None:
        """Records that so many more of the sequence's real tokens have their KV."""
        own.computed += tokens
        self.manager.cache_blocks(own.cache, own.computed - tokens, own.computed)

    def settle(self, own: DraftSequence) -> None:
        """Keeps the KV of the draft tokens that the sequence has since accepted."""
        kept, most = 0, min(len(own.ahead), own.behind - 1)
        while kept < most and own.ahead[kept] == own.cache.token_ids[own.computed + kept]:
            kept += 1
        own.ahead.clear()
        self.advance(own, kept)
        self.manager.trim(own.cache, own.computed)
