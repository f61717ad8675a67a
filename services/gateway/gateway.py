"""The gateway's core, which every API calls: it admits a request, prepares it and starts it."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import TYPE_CHECKING

import structlog

from splitfire.chat.chat_format import Chat
from splitfire.config import GatewayConfig
from splitfire.errors import Code, RequestError
from splitfire.services.gateway.adapter_catalog import AdapterCatalog
from splitfire.services.gateway.admission import BodyShare, ResponseBudget
from splitfire.services.gateway.grammar_checker import GrammarChecker
from splitfire.services.gateway.inputs import prepare
from splitfire.services.gateway.observability import EMBEDDINGS, RERANK, RequestTrace
from splitfire.services.gateway.params import RequestParams
from splitfire.services.gateway.pooling.params import PoolingParams
from splitfire.services.gateway.registry import ModelRegistry
from splitfire.services.gateway.request import Request
from splitfire.services.gateway.request_state import RequestState
from splitfire.services.gateway.served_model import GenerativeModel, ServedModel
from splitfire.services.gateway.tenants import Tenants
from splitfire.services.gateway.worker_job import CompletionStatus
from splitfire.v1.sampling_pb2 import Sampling
from splitfire.v1.status_pb2 import ServiceStatus

if TYPE_CHECKING:
    from splitfire.services.gateway.pooling.request import PoolingRequest

log = structlog.get_logger()

# Once a model can be served, health waits this long for the other services before going without them.
START_GRACE_S = 15.0
_SHUTTING_DOWN = "the gateway is shutting down"
_WAITING = "waiting for workers: /status has their states"


class Gateway:
    """Holds the served models, and the requests in flight."""

    def __init__(self, config: GatewayConfig) -> None:
        self._registry = ModelRegistry(config)
        self.adapters = AdapterCatalog(self._registry, config.is_restart)
        self._cluster = self._registry.cluster
        self._requests: set[RequestState] = set()
        self.tenants = Tenants(config)
        self._grammars = GrammarChecker()
        self._responses = ResponseBudget()
        self._started = self._draining = self._stopped = False

    async def run(self, on_health: Callable[[bool], Awaitable[None]]) -> None:
        """Keeps the workers and stores connected until it is cancelled, and reports each change of health."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._registry.run())
            tasks.create_task(self.adapters.load_missing())
            tasks.create_task(self.tenants.watch())
            await self._wait_for_start()
            while True:
                await on_health(healthy := self._is_healthy())
                await self._cluster.until(lambda: self._is_healthy() != healthy)

    @property
    def models(self) -> list[ServedModel]:
        """The first version of each listed model, as `ModelVersions.ranked` has them."""
        return [model.ranked()[0] for model in self._registry.listed()]

    def names(self) -> list[str]:
        """Lists the names and aliases of the models, and then their adapters."""
        if not (names := self._registry.names()):
            raise RequestError(_WAITING, Code.UNAVAILABLE)
        return names

    @asynccontextmanager
    async def generate(self, params: RequestParams) -> AsyncIterator[Request]:
        """Starts a request. A bad one raises on entry, and leaving the block cancels whatever still runs."""
        account = self.tenants.of(params.tenant).account(params.priority)
        request = Request(params.id, self.find_generative(params.model), account)
        with self._admitted(request, params) as trace:
            has_images = any(isinstance(prompt, Chat) and prompt.images for prompt in params.prompts)
            await request.wait_for_worker(trace, partial(self._choose, request.model, params.model, has_images))
            completions = await prepare(request, params, trace, self._grammars, self._responses)
            request.start(completions, on_stall=partial(self._release, request))
            yield request

    @asynccontextmanager
    async def pool(self, params: PoolingParams, body: BodyShare) -> AsyncIterator["PoolingRequest"]:
        """Embeds or reranks, and enters the block with the results. They count as in flight until it is left."""
        account = self.tenants.of(params.tenant).account(params.priority)
        request = self.find_model(params.model).pooling_request(params, account)
        common = RequestParams(
            params.id, params.model, (), Sampling(), tenant=params.tenant, deadline_s=params.deadline_s
        )
        with self._admitted(request, common, EMBEDDINGS if params.query is None else RERANK) as trace:
            body.admitted()
            await request.wait_for_worker(trace, partial(request.model.family.choose, params.model))
            await request.run(trace)
            yield request

    def versions(self) -> list[ServedModel]:
        return [version for model in self._registry.models() for version in model.versions]

    def find_model(self, name: str | None) -> ServedModel:
        """Returns a version of the model with this name or alias. With no name, there must be only one model."""
        return self._registry.find(name)

    def find_generative(self, name: str | None) -> GenerativeModel:
        return self.find_model(name).as_generative()

    def why_no_images(self, name: str | None) -> str | None:
        """Returns why a model cannot be given images, or None if one of its versions can."""
        model = self.find_generative(name)
        if any(version.workers.is_open and _takes_images(version) for version in model.family.versions):
            return None
        return model.images.refusal()

    def check_room(self, key_id: bytes) -> None:
        """Raises if no model would admit a caller's request, so that an API can refuse it before reading the body."""
        self._check_not_stopped()
        tenant = self.tenants.of(key_id)
        tenant.quota.check()
        admissions = [model.versions[0].admission for model in self._registry.listed()]
        if admissions and all(admission.overload(tenant.flow()) for admission in admissions):
            admissions[0].check(tenant.flow())

    def check_health(self, model: str | None = None) -> None:
        """Raises unless the gateway can serve that model, or with no name, any."""
        if self._draining:
            raise RequestError(_SHUTTING_DOWN, Code.UNAVAILABLE)
        if not self._is_healthy() or (model and not self.find_model(model).workers.is_open):
            raise RequestError(_WAITING, Code.UNAVAILABLE)

    @property
    def requests(self) -> int:
        return len(self._requests)

    async def statuses(self) -> list[ServiceStatus]:
        """Returns the gateway's own status, and then that of each service behind it."""
        others, models = await self._cluster.statuses(), self.models
        state = "ready" if self._is_healthy() else "waiting" if self._started else "starting"
        counters = [model.metrics.counters for model in models]
        own = ServiceStatus(
            role="gateway",
            state="draining" if self._draining else state,
            requests=self.requests,
            queued_requests=sum(self.count_completions(model)[0] for model in models),
            rejected_requests=sum(model.admission.rejected for model in models),
            failovers=sum(each.failovers for each in counters),
            prompt_tokens=sum(each.prompt_tokens for each in counters),
            prompt_tokens_cached=sum(each.prompt_tokens_cached for each in counters),
        )
        return [own, *others]

    def count_completions(self, model: ServedModel) -> tuple[int, int]:
        """Returns how many of a model's completions wait for a worker's first token, and how many are running."""
        waiting = running = 0
        for request in self._requests:
            if request.model.family is model.family:
                statuses = request.statuses()
                running += (own := statuses.count(CompletionStatus.RUNNING))
                waiting += len(statuses) - own - statuses.count(CompletionStatus.FINISHED)
        return waiting, running

    async def reset_prefix_cache(self) -> None:
        for version in self.versions():
            version.clear_cache()
        await self._cluster.reset_prefix_cache()

    def start_draining(self) -> None:
        """Fails the health check from now on. Requests are still served."""
        self._draining = True
        self._cluster.changed.set()

    def fail_all(self) -> None:
        """Ends the drain: requests in flight fail, and so do later ones."""
        self._stopped = True
        for request in list(self._requests):
            request.fail(RequestError(_SHUTTING_DOWN, Code.UNAVAILABLE))

    async def close(self) -> None:
        for version in self.versions():
            version.close()
        await self._grammars.close()

    @contextmanager
    def _admitted(self, request: RequestState, params: RequestParams, operation: str = "") -> Iterator[RequestTrace]:
        """Admits a request, and gives it its trace and its deadline. Leaving the block ends it."""
        self._check_not_stopped()
        account = request.account
        account.tenant.quota.check()
        request.model.admission.admit(request, request.flow, completions=1)
        account.open(request.model.name)
        self._requests.add(request)
        trace = RequestTrace(params, account.tenant.name, request.model.metrics, operation)
        with trace.running():
            expiry = _set_deadline(request, params.deadline_s)
            try:
                yield trace
            finally:
                if expiry:
                    expiry.cancel()
                self._release(request)
                trace.usage = request.usage()
                request.close()

    def _choose(self, model: ServedModel, name: str | None, has_images: bool) -> ServedModel | None:
        """Returns the version for a request, or None to wait. Raises if its name has gone, as an adapter's may."""
        if not (version := model.family.choose(name, _takes_images if has_images else None)) and name:
            self.find_model(name)
        return version

    async def _wait_for_start(self) -> None:
        await self._cluster.until(self._can_serve)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._cluster.until(self._cluster.is_complete), START_GRACE_S)
        if absent := self._cluster.absent():
            log.warning("serving without some services", absent=absent)
        self._started = True

    def _can_serve(self) -> bool:
        return any(pool.is_open for pool in self._cluster.pools)

    def _is_healthy(self) -> bool:
        """One model is enough, or a load balancer would take every gateway away for the crash of another."""
        return self._started and not self._draining and self._can_serve()

    def _check_not_stopped(self) -> None:
        if self._stopped:
            raise RequestError(_SHUTTING_DOWN, Code.UNAVAILABLE)

    def _release(self, request: RequestState) -> None:
        if request in self._requests:
            self._requests.remove(request)
            request.model.admission.release(request)
            request.account.close(request.usage())


def _takes_images(version: ServedModel) -> bool:
    return version.as_generative().images.refusal() is None


def _set_deadline(request: RequestState, deadline_s: float | None) -> asyncio.TimerHandle | None:
    if deadline_s is None:
        return None
    return asyncio.get_running_loop().call_later(deadline_s - time.monotonic(), _expire, request)


def _expire(request: RequestState) -> None:
    workers = request.model.workers
    if workers.can_serve():
        request.fail(RequestError("the request's deadline has passed", Code.DEADLINE_EXCEEDED))
    else:
        request.fail(RequestError(f"no {workers.role} worker was ready by the request's deadline", Code.UNAVAILABLE))
