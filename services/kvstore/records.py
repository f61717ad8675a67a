"""The values that the catalog keeps and hands out."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from splitfire.errors import RequestError
from splitfire.kv.client.arena import Span

_MAX_KEY_BYTES = 64


@dataclass(frozen=True)
class Part:
    """The ranges of one block that one client writes or reads."""

    key: bytes
    block_bytes: int
    ranges: tuple[Span, ...]

    def __post_init__(self) -> None:
        if not 0 < len(self.key) <= _MAX_KEY_BYTES:
            raise RequestError(f"a key has {len(self.key)} bytes, but must have 1 to {_MAX_KEY_BYTES}")
        if not self.ranges:
            raise RequestError("a block has no ranges")
        for offset, length in self.ranges:
            if not 0 <= offset < offset + length <= self.block_bytes:
                raise RequestError(f"{length} bytes at {offset} are not a range in a block of {self.block_bytes}")


@dataclass(eq=False)
class Block:
    key: bytes
    size_bytes: int
    extents: list[Span]
    written: list[Span] = field(default_factory=list)  # merged
    holds: int = 0

    @property
    def complete(self) -> bool:
        return self.written == [(0, self.size_bytes)]


class LowerTier:
    """The tier behind memory, with the events that the catalog reports to it. This base class stores nothing."""

    def size_of(self, key: bytes) -> int | None:
        """Returns the size of a block in this tier, or None if it is not here."""
        return None

    def added(self, block: Block) -> None:
        """Notes that a block in memory has become complete."""

    def evicted(self, block: Block) -> None:
        """Notes that a block's memory is about to be used again."""

    def used(self, chain: Sequence[bytes]) -> None:
        """Notes a use of a chain of blocks, which is given head first."""

    def forget(self, key: bytes) -> None:
        """Removes a block that is damaged or no longer wanted."""


@dataclass(frozen=True)
class Hold:
    """A lease's hold on one block."""

    block: Block
    spans: list[Span]  # where in the arena the client may write or read
    adds: tuple[Span, ...] = ()  # the ranges that a writer will fill


@dataclass(eq=False)
class Lease:
    id: int
    writes: bool
    expires_at: float = 0.0
    holds: list[Hold] = field(default_factory=list)
    committed: int = 0  # leading holds whose ranges count as written
    erased: bool = False  # its blocks are gone, and it only keeps their room from being used again


@dataclass(frozen=True)
class Usage:
    leases: int
    blocks_in_use: int
    blocks_cached: int
