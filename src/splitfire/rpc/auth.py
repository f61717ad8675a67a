"""Who may call: holders of an API key at the front doors, and of the cluster token between services."""

import hmac
import time
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, Self

import grpc
import structlog

from splitfire.errors import Code, RequestError
from splitfire.spec.keys import digest

log = structlog.get_logger()

# Of the gRPC call that this task serves.
TENANT: ContextVar[bytes] = ContextVar("tenant")

_OPEN_PREFIX = "/grpc.health.v1.Health/"
_LOG_INTERVAL_S = 60.0
_SHARE_TOKEN = "give every service the same --cluster-token-file or SPLITFIRE_CLUSTER_TOKEN"


def tenant_of(secret: str) -> bytes:
    """KV keys chain from this, so it must never change."""
    return digest(b"tenant 1", secret.encode(errors="replace"))


class Guard:
    """With no secrets, it admits everyone as one tenant."""

    def __init__(self, secrets: Sequence[str], if_missing: str, if_wrong: str) -> None:
        self.is_open = not secrets
        self._tenants = [tenant_of(secret) for secret in secrets]
        self._if_missing = if_missing
        self._if_wrong = if_wrong

    @classmethod
    def for_api_keys(cls, keys: Sequence[str]) -> Self:
        return cls(keys, "no API key was sent: add the header `Authorization: Bearer KEY`", "the API key is wrong")

    @classmethod
    def for_cluster(cls, token: str | None) -> Self:
        missing, wrong = f"no cluster token was sent: {_SHARE_TOKEN}", f"the cluster token is wrong: {_SHARE_TOKEN}"
        return cls([token] if token else [], missing, wrong)

    def admit(self, header: Callable[[str], str | None]) -> bytes:
        """The caller's tenant. Hashes are compared, all of them, so the time shows nothing of a secret."""
        if self.is_open:
            return b""
        scheme, _, bearer = (header("authorization") or "").strip().partition(" ")
        offers = [bearer if scheme.lower() == "bearer" else "", header("x-api-key") or ""]
        for offer in filter(None, offers):
            tenant = tenant_of(offer.strip())
            if sum(hmac.compare_digest(tenant, known) for known in self._tenants):
                return tenant
        raise RequestError(self._if_wrong if any(offers) else self._if_missing, Code.UNAUTHENTICATED)


class AuthInterceptor(grpc.aio.ServerInterceptor):
    """Guards every method but health's, known or not, before any of its messages is read."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._quiet_until_s = 0.0

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        if not handler_call_details.method.startswith(_OPEN_PREFIX):
            metadata: dict[str, Any] = dict(handler_call_details.invocation_metadata or ())
            try:
                TENANT.set(self._guard.admit(metadata.get))
            except RequestError as error:
                return grpc.stream_stream_rpc_method_handler(partial(self._refuse, str(error)))
        return await continuation(handler_call_details)

    async def _refuse(self, cause: str, _requests: Any, context: Any) -> Any:
        if (now_s := time.monotonic()) >= self._quiet_until_s:
            self._quiet_until_s = now_s + _LOG_INTERVAL_S
            log.warning("refused a call", caller=context.peer(), cause=cause)
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, cause)
