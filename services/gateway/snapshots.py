"""Snapshots of a model's recurrent state: which one a job resumes from, and where it should take new ones.

Such a model can resume only where the store has a snapshot and all the KV before it. A snapshot is as large as
thousands of tokens of KV, so there are few.
"""

import asyncio
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Iterable, Sequence

from splitfire.kv.client.stripes import stripe_start
from splitfire.kv.keys import BLOCK_TOKENS, SNAPSHOT_INTERVAL_TOKENS, group_key
from splitfire.services.gateway.store import Stores

# The search goes backwards. Its first window reaches the periodic snapshots, and each later one is this much wider.
_FIRST_WINDOW_BLOCKS = 2 * SNAPSHOT_INTERVAL_TOKENS // BLOCK_TOKENS
_WINDOW_GROWTH = 8
# A divergence gets a snapshot if that would save this share of the shared prefix, or this many blocks.
_MIN_GAIN_SHARE = 1 / 16
_MIN_GAIN_BLOCKS = 8
_RECENT_PROMPTS = 64


class Snapshots:
    """The gateway's view of the snapshots in the stores. A chain is the keys of a sequence's blocks, head first."""

    def __init__(self, stores: Stores, group: int) -> None:
        """`group` is the number of the model's recurrent cache group."""
        self._stores = stores
        self._group = group
        self._recent: deque[bytes] = deque(maxlen=_RECENT_PROMPTS)  # each prompt's chain, joined
        self._readers: Counter[bytes] = Counter()  # the jobs that await each hand-over's snapshot, by its block's key
        self._demotions: set[asyncio.Task[None]] = set()  # the loop keeps only weak references

    async def furthest(self, chain: Sequence[bytes]) -> int:
        """Returns how many of the chain's blocks precede its last stored snapshot, or 0. Marks nothing as used."""
        end, width = len(chain), _FIRST_WINDOW_BLOCKS
        while end:
            start = max(0, end - width)
            if found := await self._stores.find_at(chain, self._keys(chain, range(start, end)), peek=True):
                return max(found) + 1
            end, width = start, width * _WINDOW_GROWTH
        return 0

    async def touch(self, chain: Sequence[bytes], block_counts: Iterable[int]) -> None:
        """Marks the snapshots after these numbers of blocks as used, and has them read from disk."""
        await self._stores.find_at(chain, self._keys(chain, (count - 1 for count in block_counts if count)))

    def note_prompt(self, chain: Sequence[bytes]) -> int:
        """Remembers a prompt, and returns the most blocks that it shares with a recent one.

        The prompts of a burst are all looked up before any of them is stored, so the store cannot tell what they share.
        """
        if not chain:
            return 0
        size = len(chain[0])

        def shared_blocks(other: bytes) -> int:
            return bisect_left(range(len(chain)), True, key=lambda at: not other.startswith(chain[at], at * size))

        shared = max(map(shared_blocks, self._recent), default=0)
        self._recent.append(b"".join(chain))
        return shared

    def forget_prompts(self) -> None:
        self._recent.clear()

    def begin_handover(self, chain: Sequence[bytes]) -> None:
        """Counts a job that will read the snapshot after the chain's last block, which is a partial one."""
        self._readers[chain[-1]] += 1

    def end_handover(self, chain: Sequence[bytes]) -> None:
        """Has the snapshot evicted first, once no job awaits it: no look-up ever asks for a partial block."""
        self._readers[chain[-1]] -= 1
        if not self._readers[chain[-1]]:
            del self._readers[chain[-1]]
            stripe = chain[stripe_start(len(chain) - 1)]
            task = asyncio.create_task(self._stores.demote(stripe, group_key(chain[-1], self._group)))
            self._demotions.add(task)
            task.add_done_callback(self._demotions.discard)

    def _keys(self, chain: Sequence[bytes], indices: Iterable[int]) -> dict[int, bytes]:
        return {index: group_key(chain[index], self._group) for index in indices}


def is_worth_a_snapshot(shared_blocks: int, resumed_blocks: int) -> bool:
    """Returns whether to take a snapshot where two prompts diverge, given the last snapshot before that place."""
    return shared_blocks - resumed_blocks >= max(1, min(_MIN_GAIN_BLOCKS, _MIN_GAIN_SHARE * shared_blocks))


def count_snapshots(stored_tokens: int, prompt_tokens: int, named: Iterable[int]) -> int:
    """Counts the snapshots that a prefill worker writes for a prompt, the hand-over's included."""
    periodic = range(0, prompt_tokens, SNAPSHOT_INTERVAL_TOKENS)
    boundaries = {position - position % BLOCK_TOKENS for position in (*periodic, *named, prompt_tokens - 1)}
    return sum(position > stored_tokens for position in boundaries | {prompt_tokens})
