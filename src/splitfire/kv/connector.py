"""When blocks move between the pool and the store."""

from collections.abc import Callable
from functools import partial

from splitfire.engine.interfaces import BlockMover
from splitfire.engine.job_trace import Done
from splitfire.engine.jobs import Handover, Update
from splitfire.engine.reply import Reply
from splitfire.engine.residents import Residents
from splitfire.engine.sequence import Sequence
from splitfire.engine.step import Fetch
from splitfire.kv.client.pages import Block
from splitfire.kv.keys import BLOCK_TOKENS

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

    def fetch(self, reply: Reply, fetch: Fetch) -> None:
        assert self._mover, "without a store, no sequence has stored tokens"

        def done(missing: list[int]) -> None:
            self._post(partial(self._residents.fetched, fetch, missing))
            if missing:
                reply.log.info("computing what the store lacks", blocks=len(missing))

        with reply.trace.copying("kv read", len(fetch.blocks), done) as traced:
            self._mover.fetch(fetch.blocks, traced)

    def publish_new(self, reply: Reply) -> None:
        """Blocks go before a window leaves them behind: a prompt that shares only part of this one will need them."""
        sequence = reply.sequence
        first, end = sequence.published_blocks, sequence.computed // BLOCK_TOKENS
        if end >= first + self._batch_blocks or (self._windowed and end > first and _has_passed(sequence, first)):
            self._publish(reply, sequence.blocks(first, end * BLOCK_TOKENS))
            sequence.published_blocks = end

    def publish_full(self, reply: Reply) -> None:
        """The whole chain: the store takes only what it lacks, and learns that the head is as fresh as the tail."""
        sequence = reply.sequence
        self._publish(reply, sequence.blocks(0, sequence.computed - sequence.computed % BLOCK_TOKENS))

    def hand_over(self, reply: Reply, deliver: Callable[[list[Update]], None]) -> None:
        tokens = reply.sequence.computed
        blocks = reply.sequence.blocks(0, tokens)

        def announce(missing: list[int]) -> None:
            # Straight from the mover's thread: ours may be half a second into the next prompt by now.
            arrived = sorted(set(range(len(blocks))).difference(missing))
            end = min(tokens, (blocks[arrived[-1]].index + 1) * BLOCK_TOKENS) if arrived else 0
            deliver([Handover(reply.job.id, end)])

        self._publish(reply, blocks, announce)

    def _publish(self, reply: Reply, blocks: list[Block], then: Done = lambda missing: None) -> None:
        if not (self._mover and blocks):
            then(list(range(len(blocks))))
            return

        def done(missing: list[int]) -> None:
            self._post(partial(self._residents.unpin, blocks))
            then(missing)

        self._residents.pin(blocks)
        with reply.trace.copying("kv write", len(blocks), done) as traced:
            self._mover.publish(blocks, traced)


def _has_passed(sequence: Sequence, index: int) -> bool:
    """Whether some window has left a block behind."""
    return any(table.group.first_block(sequence.computed) > index for table in sequence.tables)
