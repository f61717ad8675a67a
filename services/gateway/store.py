"""What the gateway asks of the KV stores: how much of a prompt they hold, and how much they could."""

import asyncio
import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import grpc

from splitfire.kv.client.stripes import STRIPE_BLOCKS, ranking
from splitfire.rpc.discovery import Endpoint
from splitfire.services.gateway.peer import Peer
from splitfire.services.gateway.roster import Roster
from splitfire.v1.kvstore_pb2 import EraseRequest, LookupRequest, LookupResponse
from splitfire.v1.kvstore_pb2_grpc import KvStoreServiceStub

_LOOKUP_TIMEOUT_S = 0.5
# By then, a ping has gone unanswered for a whole beat.
_DOUBTFUL_BEATS = 2


class StoreLink(Peer):
    def __init__(self, endpoint: Endpoint, on_change: Callable[[], None]) -> None:
        super().__init__("kvstore", endpoint, on_change)
        self._stub: Any = KvStoreServiceStub(self.channel)
        self._beating: asyncio.Task[None] | None = None
        self._latest = LookupResponse()
        self._overdue = False

    @property
    def responsive(self) -> bool:
        """Going without the store costs little, so it is avoided well before it counts as lost."""
        return self.ready and not self._overdue and self._silent_beats < _DOUBTFUL_BEATS

    @property
    def store_id(self) -> int:
        return self._latest.store_id

    async def attend(self) -> None:
        await self._look_up(LookupRequest(), self.CALL_TIMEOUT_S)
        self._beating = beating = asyncio.create_task(self.heartbeat())
        self.set_connected(True)
        try:
            await asyncio.wait((beating,))
        finally:
            beating.cancel()
            self.set_connected(False)

    async def ping(self) -> None:
        await self._look_up(LookupRequest(), None)

    async def request_erasure(self, timeout_s: float) -> None:
        await self._stub.Erase(EraseRequest(), timeout=timeout_s)

    async def report_refusal(self) -> None:
        """A store is only a cache, so its readiness does not depend on gateways."""

    def capacity_blocks(self, block_bytes: int) -> int:
        granule_bytes = self._latest.granule_bytes
        if not (granule_bytes and block_bytes):
            return 0
        return self._latest.capacity_bytes // granule_bytes // math.ceil(block_bytes / granule_bytes)

    async def find(self, keys: Sequence[bytes]) -> Sequence[bool]:
        """Whether it has each. The store is a cache, so any failure is a miss."""
        with contextlib.suppress(grpc.RpcError):
            return (await self._look_up(LookupRequest(keys=keys), _LOOKUP_TIMEOUT_S)).present
        return ()

    async def _look_up(self, request: LookupRequest, timeout_s: float | None) -> LookupResponse:
        before = self._latest
        try:
            response: LookupResponse = await self._stub.Lookup(request, timeout=timeout_s)
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                self._overdue |= self._latest is before  # one that answers others is only busy
            elif self._beating:
                self._overdue = True
                self._beating.cancel()
            raise
        self._latest, self._overdue, self._silent_beats = response, False, 0
        return response


class Stores(Roster[StoreLink]):
    def __init__(self, entries: Sequence[str], on_change: Callable[[], None]) -> None:
        super().__init__(entries, partial(StoreLink, on_change=on_change), on_change)

    def responsive(self) -> list[StoreLink]:
        return [store for store in self if store.responsive]

    def capacity_blocks(self, block_bytes: int) -> int:
        """Each gets an equal share of the blocks, so the smallest sets the limit."""
        capacities = {store.store_id: store.capacity_blocks(block_bytes) for store in self.responsive()}
        return len(capacities) * min(capacities.values(), default=0)

    async def find(self, keys: Sequence[bytes]) -> list[bool]:
        """For each block of a chain, whether it is where a worker will look for it."""
        stores = self.responsive()
        store_ids = [store.store_id for store in stores]
        shares: defaultdict[StoreLink, list[int]] = defaultdict(list)
        for start in range(0, len(keys), STRIPE_BLOCKS):
            for place in ranking(keys[start], store_ids):
                shares[stores[place]] += range(start, min(start + STRIPE_BLOCKS, len(keys)))
        present = [False] * len(keys)

        async def ask(store: StoreLink, share: list[int]) -> None:
            for index, found in zip(share, await store.find([keys[index] for index in share]), strict=False):
                present[index] |= found

        await asyncio.gather(*(ask(store, share) for store, share in shares.items()))
        return present
