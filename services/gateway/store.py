"""What the gateway asks of the KV store: how much of a prompt it holds."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

import grpc

from splitfire.services.gateway.peer import Peer
from splitfire.spec.keys import BLOCK_TOKENS, full_block_keys
from splitfire.v1.kvstore_pb2 import LookupRequest
from splitfire.v1.kvstore_pb2_grpc import KvStoreServiceStub

_LOOKUP_TIMEOUT_S = 0.5


class StoreLink(Peer):
    def __init__(self, address: str, on_change: Callable[[], None]) -> None:
        super().__init__("kvstore", address, on_change)
        self._stub: Any = KvStoreServiceStub(self.channel)
        self._gone = asyncio.Event()

    async def attend(self) -> None:
        await self._stub.Lookup(LookupRequest(), timeout=self.CALL_TIMEOUT_S)
        self._gone.clear()
        self.set_ready(True)
        await self._gone.wait()

    async def stored_tokens(self, chain_start: bytes, token_ids: Sequence[int]) -> int:
        """The store is a cache, so any failure is a miss."""
        if not self.ready or len(token_ids) < BLOCK_TOKENS:
            return 0
        request = LookupRequest(keys=full_block_keys(chain_start, token_ids))
        try:
            found: int = (await self._stub.Lookup(request, timeout=_LOOKUP_TIMEOUT_S)).found
        except grpc.aio.AioRpcError as error:
            if error.code() != grpc.StatusCode.DEADLINE_EXCEEDED:  # a busy store is still worth prefilling into
                self.set_ready(False)
                self._gone.set()
            return 0
        return found * BLOCK_TOKENS
