"""One reply's tokens, and how far their KV has come."""

from dataclasses import dataclass, field

from splitfire.spec.keys import BLOCK_TOKENS, block_key, full_block_keys


@dataclass(frozen=True, slots=True)
class Block:
    """The first `tokens` tokens of a page, and their address in the store."""

    key: bytes
    page: int
    tokens: int
    group: int = 0  # its KV group


@dataclass(eq=False, slots=True)
class Sequence:
    token_ids: list[int]
    chain_start: bytes  # the parent of its first block
    max_kv_tokens: int  # the most tokens that it will ever have KV for
    stored_tokens: int = 0  # how many leading tokens the store is believed to hold

    # The scheduler's own.
    arrival: int = 0  # lower is older, and comes first in everything
    pages: list[int] = field(default_factory=list)  # empty unless it is running
    computed: int = 0  # how many leading tokens have their KV in those pages
    fetching: list[Block] | None = None
    _keys: list[bytes] = field(default_factory=list)

    @property
    def pending(self) -> int:
        """Never 0 between steps: the last token is always computed, for the sake of its logits."""
        return len(self.token_ids) - self.computed

    @property
    def shareable_blocks(self) -> int:
        """Those before the last token's, which this sequence has to write to."""
        return (len(self.token_ids) - 1) // BLOCK_TOKENS

    def key(self, index: int) -> bytes:
        """Of a full block. Each is hashed once."""
        if index >= len(self._keys):
            hashed = len(self._keys)
            self._keys += full_block_keys(self._parent(hashed), self.token_ids[hashed * BLOCK_TOKENS :])
        return self._keys[index]

    def blocks(self, first: int, end_token: int) -> list[Block]:
        """From block `first` up to a token. The last block is partial if that token is inside it."""
        full, rest = divmod(end_token, BLOCK_TOKENS)
        blocks = [Block(self.key(index), self.pages[index], BLOCK_TOKENS) for index in range(first, full)]
        if rest:
            key = block_key(self._parent(full), self.token_ids[end_token - rest : end_token])
            blocks.append(Block(key, self.pages[full], rest))
        return blocks

    def _parent(self, index: int) -> bytes:
        return self.key(index - 1) if index else self.chain_start
