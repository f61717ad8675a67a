"""What the gateway asks of the KV store: how much of a prompt it holds, and how much it could."""

import asyncio
import math
from collections.abc import Callable, Sequence
from typing import Any

import grpc

from splitfire.services.gateway.peer import Peer
from splitfire.spec.keys import BLOCK_TOKENS, full_block_keys
from splitfire.v1.kvstore_pb2 import LookupRequest, LookupResponse
from splitfire.v1.kvstore_pb2_grpc import KvStoreServiceStub

_LOOKUP_TIMEOUT_S = 0.5


class StoreLink(Peer):
    def __init__(self, address: str, on_change: Callable[[], None]) -> None:
        super().__init__("kvstore", address, on_change)
        self._stub: Any = KvStoreServiceStub(self.channel)
        self._gone = asyncio.Event()
        self._latest = LookupResponse()

    async def attend(self) -> None:
        self._latest = await self._stub.Lookup(LookupRequest(), timeout=self.CALL_TIMEOUT_S)
        self._gone.clear()
        self.set_ready(True)
        await self._gone.wait()

    def capacity_blocks(self, block_bytes: int) -> int:
        """0 while the store is away."""
        granule_bytes = self._latest.granule_bytes
        if not (self.ready and granule_bytes and block_bytes):
            return 0
        return self._latest.capacity_bytes // granule_bytes // math.ceil(block_bytes / granule_bytes)

    async def stored_tokens(self, chain_start: bytes, token_ids: Sequence[int]) -> int:
        """The store is a cache, so any failure is a miss."""
        if not self.ready or len(token_ids) < BLOCK_TOKENS:
            return 0
        request = LookupRequest(keys=full_block_keys(chain_start, token_ids))
        try:
            response: LookupResponse = await self._stub.Lookup(request, timeout=_LOOKUP_TIMEOUT_S)
        except grpc.aio.AioRpcError as error:
            if error.code() != grpc.StatusCode.DEADLINE_EXCEEDED:  # a busy store is still worth prefilling into
                self.set_ready(False)
                self._gone.set()
            return 0
        self._latest = response
        return response.found * BLOCK_TOKENS
