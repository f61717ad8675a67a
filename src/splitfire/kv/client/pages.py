"""Which part of each stored block one rank holds."""

from dataclasses import dataclass

from splitfire.kernels.cache import PageCopier


@dataclass(frozen=True, slots=True)
class Block:
    """The first `tokens` tokens of a page, or the recurrent state after them, and their address in the store."""

    key: bytes
    page: int  # in its group's pool
    tokens: int
    group: int = 0  # its cache group
    index: int = 0  # its place among the sequence's blocks
    stripe: bytes = b""  # the key that chooses its store


@dataclass(frozen=True)
class GroupPages:
    """One rank's pages of one cache group. A stored block is made of units, each one head of one layer."""

    copier: PageCopier
    block_units: int  # in a whole block
    own_units: tuple[int, ...]  # where the units of this rank's page belong in the block, ascending
    token_bytes: int  # what a unit takes for each token; 0 for recurrent state
    state_bytes: int = 0  # what a unit of recurrent state takes, whatever the tokens
    writes: bool = True  # of the ranks that hold the same units, only one sends them

    def unit_bytes(self, tokens: int) -> int:
        return tokens * self.token_bytes + self.state_bytes
