"""A prompt's block keys, hashed once for the store and the router, and how much of it the store holds."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from splitfire.kv.keys import BLOCK_TOKENS, full_block_keys
from splitfire.services.gateway.routing.estimate import Mark, marks_of

# How long after a reply's end its last blocks are still expected in the store.
PUBLISH_S = 0.5
_FIRST_RETRY_S = 0.002


@dataclass(frozen=True)
class Prefix:
    chain_start: bytes
    keys: list[bytes]  # of the full blocks
    marks: list[Mark]
    stored_tokens: int  # up to the end of the last stored block
    hole_tokens: int = 0  # of those, the ones that no store has

    def keys_with(self, prompt_ids: Sequence[int], reply_ids: Sequence[int]) -> list[bytes]:
        tail = [*prompt_ids[len(self.keys) * BLOCK_TOKENS :], *reply_ids]
        return self.keys + full_block_keys(self.keys[-1] if self.keys else self.chain_start, tail)


class Prefixes:
    """A worker publishes a reply's last blocks after its last token, so the next turn may get here before they land."""

    def __init__(self, find: Callable[[Sequence[bytes]], Awaitable[list[bool]]]) -> None:
        self._find = find
        self._expected: OrderedDict[bytes, float] = OrderedDict()  # a reply's last key, and until when; soonest first

    def expect(self, key: bytes) -> None:
        now_s = time.monotonic()
        while self._expected and next(iter(self._expected.values())) <= now_s:
            self._expected.popitem(last=False)
        self._expected[key] = now_s + PUBLISH_S
        self._expected.move_to_end(key)

    async def look_up(self, chain_start: bytes, token_ids: Sequence[int]) -> Prefix:
        keys = full_block_keys(chain_start, token_ids)
        retry_s = _FIRST_RETRY_S
        while True:
            asked_s = time.monotonic()
            present = await self._find(keys)
            found = [*present, False].index(False)
            until_s = max(filter(None, map(self._expected.get, keys[found:])), default=0)
            if until_s <= asked_s:
                reach = len(present) - [*reversed(present), True].index(True)
                holes = reach - sum(present)
                return Prefix(chain_start, keys, marks_of(keys), reach * BLOCK_TOKENS, holes * BLOCK_TOKENS)
            await asyncio.sleep(min(retry_s, until_s - asked_s))
            retry_s *= 2
