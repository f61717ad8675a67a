"""When blocks move between the pool and the store."""

from collections.abc import Callable
from functools import partial

import structlog

from splitfire.engine.interfaces import BlockMover
from splitfire.scheduling.residents import Residents
from splitfire.scheduling.sequence import Block, Sequence
from splitfire.scheduling.step import Fetch
from splitfire.spec.keys import BLOCK_TOKENS

log = structlog.get_logger()

# A call to the store costs more than copying a block, so blocks that nobody waits for leave several at a time.
PUBLISH_BLOCKS = 4

Post = Callable[[Callable[[], None]], None]


class Copies:
    """Used on the engine's thread, to which `post` brings the end of each copy back."""

    def __init__(self, residents: Residents, mover: BlockMover | None, post: Post, hands_over: bool) -> None:
        self.has_store = mover is not None
        self._residents = residents
        self._windowed = residents.windowed
        self._mover = mover
        self._post = post
        self._batch_blocks = 1 if hands_over else PUBLISH_BLOCKS

    def fetch(self, fetch: Fetch, request_id: str) -> None:
        assert self._mover, "without a store, no sequence has stored tokens"

        def done(found: int) -> None:
            self._post(partial(self._residents.fetched, fetch, found))
            if found < len(fetch.blocks):
                log.info("computing what the store lacks", request_id=request_id, blocks=len(fetch.blocks) - found)

        self._mover.fetch(fetch.blocks, done)

    def publish_new(self, sequence: Sequence) -> None:
        """Blocks go before a window leaves them behind: a prompt that shares only part of this one will need them."""
        first, end = sequence.published_blocks, sequence.computed // BLOCK_TOKENS
        if end >= first + self._batch_blocks or (self._windowed and end > first and _has_passed(sequence, first)):
            self._publish(sequence.blocks(first, end * BLOCK_TOKENS))
            sequence.published_blocks = end

    def publish_full(self, sequence: Sequence) -> None:
        """The whole chain: the store takes only what it lacks, and learns that the head is as fresh as the tail."""
        self._publish(sequence.blocks(0, sequence.computed - sequence.computed % BLOCK_TOKENS))

    def hand_over(self, sequence: Sequence, announce: Callable[[int], None]) -> None:
        """`announce` gets the number of tokens stored, on the mover's thread: ours may be deep in a step by then."""
        tokens = sequence.computed
        blocks = sequence.blocks(0, tokens)

        def then(stored: int) -> None:
            if stored == len(blocks):
                announce(tokens)
            else:
                announce(blocks[stored].index * BLOCK_TOKENS if stored else 0)

        self._publish(blocks, then)

    def _publish(self, blocks: list[Block], then: Callable[[int], None] = lambda stored: None) -> None:
        if not (self._mover and blocks):
            then(0)
            return

        def done(stored: int) -> None:
            self._post(partial(self._residents.unpin, blocks))
            then(stored)

        self._residents.pin(blocks)
        self._mover.publish(blocks, done)


def _has_passed(sequence: Sequence, index: int) -> bool:
    """Whether some window has left a block behind."""
    return any(table.group.first_block(sequence.computed) > index for table in sequence.tables)
