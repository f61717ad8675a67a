"""What the gateway asks of the KV stores: how much of a prompt they hold, and how much they could."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import compress
from typing import Any

import grpc

from splitfire.kv.client.stripes import ranking, stripe_start
from splitfire.rpc.channels import client_span
from splitfire.rpc.discovery import Endpoint
from splitfire.services.gateway.endpoints import Endpoints
from splitfire.services.gateway.peer import Peer
from splitfire.v1.kvstore_pb2 import DemoteRequest, EraseRequest, LookupRequest, LookupResponse
from splitfire.v1.kvstore_pb2_grpc import KvStoreServiceStub

_LOOKUP_TIMEOUT_S = 0.5
# By then, a ping has gone unanswered for a whole heartbeat.
_SUSPECT_HEARTBEATS = 2


class StoreLink(Peer):
    """The gateway's connection to one KV store."""

    def __init__(self, endpoint: Endpoint, on_change: Callable[[], None]) -> None:
        super().__init__("kvstore", endpoint, on_change)
        self._stub: Any = KvStoreServiceStub(self.channel)
        self._heartbeat: asyncio.Task[None] | None = None
        self._latest = LookupResponse()
        self._timed_out = False

    @property
    def responsive(self) -> bool:
        """Whether to use it. Going without a store costs little, so it is avoided well before it counts as lost."""
        return self.ready and not self._timed_out and self._missed_heartbeats < _SUSPECT_HEARTBEATS

    @property
    def store_id(self) -> int:
        return self._latest.store_id

    async def run_connection(self) -> None:
        await self._look_up(LookupRequest(), self.CALL_TIMEOUT_S)
        self._heartbeat = heartbeat = asyncio.create_task(self.heartbeat())
        self.set_connected(True)
        try:
            await asyncio.wait((heartbeat,))
        finally:
            heartbeat.cancel()
            self.set_connected(False)

    async def ping(self) -> None:
        await self._look_up(LookupRequest(), None)

    async def request_erasure(self, timeout_s: float) -> None:
        await self._stub.Erase(EraseRequest(), timeout=timeout_s)

    async def report_refusal(self) -> None:
        """A store is only a cache, so its readiness does not depend on gateways."""

    @property
    def capacity_bytes(self) -> int:
        return self._latest.capacity_bytes

    def footprint_bytes(self, block_bytes: int) -> int:
        """Returns the memory that a block of this size takes in it."""
        return block_bytes + -block_bytes % (self._latest.granule_bytes or 1)

    async def find(self, keys: Sequence[bytes], *, peek: bool) -> Sequence[bool]:
        """Returns whether it has each key. The store is a cache, so any failure is a miss."""
        with contextlib.suppress(grpc.RpcError), self._client_span("Lookup"):
            return (await self._look_up(LookupRequest(keys=keys, peek=peek), _LOOKUP_TIMEOUT_S)).present
        return ()

    async def demote(self, key: bytes) -> None:
        with contextlib.suppress(grpc.RpcError), self._client_span("Demote"):
            await self._stub.Demote(DemoteRequest(keys=[key]), timeout=self.CALL_TIMEOUT_S)

    def _client_span(self, method: str) -> contextlib.AbstractContextManager[None]:
        return client_span(f"splitfire.v1.KvStoreService/{method}", self.address)

    async def _look_up(self, request: LookupRequest, timeout_s: float | None) -> LookupResponse:
        before = self._latest
        try:
            response: LookupResponse = await self._stub.Lookup(request, timeout=timeout_s)
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                self._timed_out |= self._latest is before  # one that answers others is only busy
            elif self._heartbeat:
                self._timed_out = True
                self._heartbeat.cancel()
            raise
        self._latest, self._timed_out, self._missed_heartbeats = response, False, 0
        return response


class Stores(Endpoints[StoreLink]):
    def __init__(self, entries: Sequence[str], on_change: Callable[[], None]) -> None:
        super().__init__(entries, partial(StoreLink, on_change=on_change), on_change)

    def responsive(self) -> list[StoreLink]:
        return [store for store in self if store.responsive]

    def capacity_bytes(self) -> int:
        """Returns their memory together. Each gets an equal share of the blocks, so the smallest sets the limit."""
        capacities = self._capacities()
        return len(capacities) * min(capacities, default=0)

    def footprint_bytes(self, block_bytes: int) -> int:
        """Returns the memory that a block of this size takes in a store."""
        return max((store.footprint_bytes(block_bytes) for store in self.responsive()), default=block_bytes)

    def can_hold(self, blocks: int, block_bytes: int, snapshot_bytes: int = 0) -> bool:
        """Returns whether they have room for a chain of blocks, and for a snapshot, which goes whole to any of them."""
        capacities = self._capacities()
        spare_bytes = min(capacities, default=0) - self.footprint_bytes(snapshot_bytes)
        return block_bytes > 0 and blocks <= len(capacities) * (spare_bytes // self.footprint_bytes(block_bytes))

    async def find(self, keys: Sequence[bytes]) -> list[bool]:
        """Returns, for each block of a chain, whether it is where a worker will look for it."""
        found = await self.find_at(keys, dict(enumerate(keys)))
        return [index in found for index in range(len(keys))]

    async def find_at(self, chain: Sequence[bytes], keys: Mapping[int, bytes], *, peek: bool = False) -> set[int]:
        """Returns the indices of those `keys` that are stored. Each is in the stripe of the chain's block there."""
        if not keys:
            return set()
        stores_of = cache(partial(_stores_of, self.responsive()))
        shares: defaultdict[StoreLink, list[int]] = defaultdict(list)
        for index in keys:
            for store in stores_of(chain[stripe_start(index)]):
                shares[store].append(index)
        found: set[int] = set()

        async def ask(store: StoreLink, share: list[int]) -> None:
            found.update(compress(share, await store.find([keys[index] for index in share], peek=peek)))

        await asyncio.gather(*(ask(store, share) for store, share in shares.items()))
        return found

    async def demote(self, stripe: bytes, key: bytes) -> None:
        await asyncio.gather(*(store.demote(key) for store in _stores_of(self.responsive(), stripe)))

    def _capacities(self) -> list[int]:
        """Lists each store's memory once, though two addresses may lead to it."""
        return list({store.store_id: store.capacity_bytes for store in self.responsive()}.values())


def _stores_of(stores: Sequence[StoreLink], stripe: bytes) -> list[StoreLink]:
    return [stores[place] for place in ranking(stripe, [store.store_id for store in stores])]
