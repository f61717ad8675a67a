"""One reply's tokens, and how far their KV has come."""

from dataclasses import dataclass, field

from splitfire.kv.client.pages import Block
from splitfire.kv.client.stripes import stripe_start
from splitfire.kv.keys import BLOCK_TOKENS, block_key, blocks_for, full_block_keys, group_key
from splitfire.kv.spec import CacheGroup


@dataclass(eq=False, slots=True)
class Table:
    """The pages of a sequence's consecutive blocks, in one KV group."""

    group: CacheGroup
    first: int = 0
    pages: list[int] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.first + len(self.pages)


@dataclass(eq=False, slots=True)
class Sequence:
    token_ids: list[int]
    chain_start: bytes  # the parent of its first block
    max_kv_tokens: int  # the most tokens that it will ever have KV for
    stored_tokens: int = 0  # how many leading tokens the store is believed to hold
    published_blocks: int = 0  # how many leading blocks need not be sent there
    alone: bool = False  # until its next token, nothing else is in flight with it
    scoring_from: int | None = None  # every position from this one on needs logits, not just the last
    draft: list[int] = field(default_factory=list)  # guesses at its next tokens, which a step checks if it has room

    # The scheduler's own.
    arrival: int = 0  # lower is older, and comes first in everything
    tables: list[Table] = field(default_factory=list)  # one for each KV group; empty unless it is running
    room: int = 0  # the position at which the first of them ends
    computed: int = 0  # the position from which those pages let it go on
    scheduled: int = 0  # the same, once its steps in flight have ended
    steps: int = 0  # how many those are
    fetching: list[Block] | None = None
    blind_fetches: int = 0  # those that lacked even their first block
    _keys: list[bytes] = field(default_factory=list)

    @property
    def pending(self) -> int:
        """0 only while its next token is being drawn: the last one is always computed, for the sake of its logits."""
        return len(self.token_ids) - self.scheduled

    @property
    def first_output(self) -> int:
        """The first position whose logits are still wanted. No cache has those, so it is computed whatever is there."""
        return len(self.token_ids) - 1 if self.scoring_from is None else self.scoring_from

    @property
    def shareable_blocks(self) -> int:
        """Those before the first output's, which this sequence has to write to."""
        return self.first_output // BLOCK_TOKENS

    @property
    def stored_position(self) -> int:
        """Where it would go on after a fetch."""
        return min(self.stored_tokens, len(self.token_ids) - 1)

    def sees(self, position: int) -> bool:
        """Whether every table reaches back as far as a token there attends."""
        return all(table.first <= table.group.first_block(position) for table in self.tables)

    def pages_at(self, index: int) -> list[int]:
        """A block's page in each group."""
        return [table.pages[index - table.first] for table in self.tables]

    def key(self, index: int, group: int) -> bytes:
        """Of a full block. Its tokens are hashed once."""
        if index >= len(self._keys):
            hashed = len(self._keys)
            self._keys += full_block_keys(self._parent(hashed), self.token_ids[hashed * BLOCK_TOKENS :])
        return group_key(self._keys[index], group)

    def blocks(self, first: int, end_token: int) -> list[Block]:
        """Those in its tables from block `first` up to a token, head first. The last ones may be partial."""
        blocks = []
        for index in range(max(first, min(table.first for table in self.tables)), blocks_for(end_token)):
            tokens = min(end_token - index * BLOCK_TOKENS, BLOCK_TOKENS)
            if tokens == BLOCK_TOKENS:
                key = self.key(index, 0)
            else:
                key = block_key(self._parent(index), self.token_ids[end_token - tokens : end_token])
            stripe = key if stripe_start(index) == index else self.key(stripe_start(index), 0)
            for group, table in enumerate(self.tables):
                if index >= table.first:
                    page = table.pages[index - table.first]
                    blocks.append(Block(group_key(key, group), page, tokens, group, index, stripe))
        return blocks

    def _parent(self, index: int) -> bytes:
        return self.key(index - 1, 0) if index else self.chain_start
