"""The workers and the store behind a gateway: which are usable, and which one gets a job."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence

import structlog

from splitfire.config import GatewayConfig
from splitfire.errors import Code, RequestError
from splitfire.services.gateway.backlog import Backlog
from splitfire.services.gateway.link import WorkerLink
from splitfire.services.gateway.peer import Peer
from splitfire.services.gateway.request import Limits
from splitfire.services.gateway.store import StoreLink
from splitfire.spec.keys import blocks_for, chain_start
from splitfire.v1.status_pb2 import ServiceStatus
from splitfire.v1.worker_pb2 import DescribeResponse

log = structlog.get_logger()

# Once a decode worker is ready, health waits this long for the other services before going without them.
START_GRACE_S = 15.0
_IDENTITY = {"weights_digest": "weights", "kv_dtype": "kv_dtype"}


class Fleet:
    def __init__(self, config: GatewayConfig, config_digest: str) -> None:
        self._model_name, self._config_digest = config.model, config_digest
        self._min_prefill_tokens = config.min_prefill_tokens
        self._changed = asyncio.Event()
        self._prefill = [WorkerLink("prefill", at, self._changed.set, self._objection) for at in config.prefill]
        self._decode = [WorkerLink("decode", at, self._changed.set, self._objection) for at in config.decode]
        self._store = StoreLink(config.kvstore, self._changed.set) if config.kvstore else None
        self._peers: list[Peer] = [*self._prefill, *self._decode, *([self._store] if self._store else [])]
        # The first decode worker to answer fixes the weights and the KV type for the gateway's life.
        self._model: DescribeResponse | None = None
        self._has_model = asyncio.Event()
        self.backlog = Backlog(self._store_blocks)
        self.started = False

    async def run(self, on_health: Callable[[bool], Awaitable[None]]) -> None:
        """Keeps every service connected, until cancelled."""
        try:
            async with asyncio.TaskGroup() as tasks:
                for peer in self._peers:
                    tasks.create_task(self._keep_connected(peer))
                await self._wait_for_start()
                while True:
                    self._changed.clear()
                    await on_health(self.healthy)
                    await self._changed.wait()
        finally:
            await asyncio.gather(*(peer.channel.close() for peer in self._peers))

    @property
    def healthy(self) -> bool:
        return self.started and self._can_decode()

    def limits(self) -> Limits:
        """Those of the roomiest decode worker; a job goes only to a worker that it fits."""
        ready = [link.description for link in self._decode if link.ready]
        if not ready:
            raise _no_decode_worker()
        worker = max(ready, key=_context_tokens)
        by_memory = worker.kv_capacity_tokens < worker.max_model_len
        source = "the KV pool's capacity" if by_memory else "the maximum context length"
        return Limits(worker.vocab_size, _context_tokens(worker), source)

    async def stored_tokens(self, cache_namespace: bytes, token_ids: Sequence[int]) -> int:
        if self._store is None or self._model is None or len(token_ids) < self._min_prefill_tokens:
            return 0
        return await self._store.stored_tokens(chain_start(self._model.cache_root, cache_namespace), token_ids)

    def choose(self, prompt_tokens: int, total_tokens: int, uncached_tokens: int) -> WorkerLink:
        """The least loaded worker for a job that may grow to `total_tokens`."""
        decode = _least_loaded(self._decode, total_tokens, held_tokens=total_tokens)
        if decode is None:
            raise _no_decode_worker()
        # Without a store that can hold it, a prefill worker's KV could not reach decode.
        if uncached_tokens >= max(1, self._min_prefill_tokens) and blocks_for(prompt_tokens) <= self._store_blocks():
            return _least_loaded(self._prefill, total_tokens, held_tokens=prompt_tokens) or decode
        return decode

    async def statuses(self) -> list[ServiceStatus]:
        return await asyncio.gather(*(peer.status() for peer in self._peers))

    def _store_blocks(self) -> int:
        return self._store.capacity_blocks(self._model.kv_block_bytes) if self._store and self._model else 0

    def _can_decode(self) -> bool:
        return any(link.ready for link in self._decode)

    async def _keep_connected(self, peer: Peer) -> None:
        if peer.role == "prefill":
            await self._has_model.wait()
        await peer.keep_connected()

    async def _wait_for_start(self) -> None:
        await self._until(self._can_decode)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(START_GRACE_S):
                await self._until(lambda: not self._absent())
        if absent := self._absent():
            log.warning("serving without some services", absent=absent)
        self.started = True

    def _absent(self) -> list[str]:
        return [f"{peer.role} {peer.address}" for peer in self._peers if not (peer.ready or peer.refusal)]

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    def _objection(self, role: str, worker: DescribeResponse) -> str | None:
        if worker.role != role:
            return f"it is a {worker.role} worker, but was listed as {role}"
        if worker.config_digest != self._config_digest:
            return f"it serves another model: its config differs from that of the gateway's {self._model_name}"
        if self._model is None:
            self._model = worker
            self._has_model.set()
        if worker.cache_root == self._model.cache_root:
            return None
        differences = [
            f"{name} ({getattr(worker, field)[:16]}, not {getattr(self._model, field)[:16]})"
            for field, name in _IDENTITY.items()
            if getattr(worker, field) != getattr(self._model, field)
        ]
        return f"it differs from the first decode worker in {' and '.join(differences) or 'its numerics version'}"


def _context_tokens(worker: DescribeResponse) -> int:
    return min(worker.max_model_len, worker.kv_capacity_tokens)


def _least_loaded(links: Sequence[WorkerLink], total_tokens: int, held_tokens: int) -> WorkerLink | None:
    usable = (
        link
        for link in links
        if link.ready
        and total_tokens <= link.description.max_model_len
        and held_tokens <= link.description.kv_capacity_tokens
    )
    return min(usable, key=lambda link: len(link.jobs), default=None)


def _no_decode_worker() -> RequestError:
    return RequestError("no decode worker is ready", Code.UNAVAILABLE)
