"""gRPC channels between our services, and the protocol version that their two ends must share."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import grpc
from opentelemetry.trace import SpanKind, get_current_span

from splitfire.errors import ConfigError
from splitfire.process.credentials import security as own_security
from splitfire.rpc.tls import read_identity, read_roots
from splitfire.telemetry import tracing

# Raise this with any change to worker.proto or kvstore.proto that the previous release would misread.
PROTOCOL_VERSION = 4
_PROTOCOL_HEADER = "splitfire-protocol"
# A caller sends this with each call, and a server with each answer to GetStatus.
PROTOCOL_METADATA = ((_PROTOCOL_HEADER, str(PROTOCOL_VERSION)),)

ChannelOptions = tuple[tuple[str, int], ...]

# A peer that has vanished or is frozen is noticed in 10 s, not after TCP's minutes.
KEEPALIVE_OPTIONS = (
    ("grpc.keepalive_time_ms", 5_000),
    ("grpc.keepalive_timeout_ms", 5_000),
    ("grpc.http2.ping_timeout_ms", 5_000),
    ("grpc.http2.max_pings_without_data", 0),
)

_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    # Services start together, so the first attempts fail, and the wait after the last one delays readiness.
    # min_reconnect_backoff_ms stays as it is: despite its name, it is the time allowed for a handshake.
    ("grpc.initial_reconnect_backoff_ms", 10),
    ("grpc.max_reconnect_backoff_ms", 50),
    ("grpc.dns_min_time_between_resolutions_ms", 1_000),
    # Otherwise channels to one address share a connection, and small messages queue behind KV blocks.
    ("grpc.use_local_subchannel_pool", 1),
)

_ADDRESS = re.compile(r"(?:\[[^\s\[\]]+\]|[^\s:/\[\]]+):([0-9]{1,5})")
_TLS_FAULT = re.compile(
    r"(?<=OPENSSL_internal:)\w+|[Hh]ostname [Vv]erification|Peer name \S+ is not in peer certificate"
)
_CLOSED_AT_ONCE = re.compile(r"failed to connect .*(Socket closed|Connection reset|Broken pipe)")


def join_address(host: str, port: int) -> str:
    """Returns HOST:PORT, with an IPv6 literal in brackets."""
    host = host.strip("[]")
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def aio_channel(address: str, server_name: str | None = None, options: ChannelOptions = ()) -> grpc.aio.Channel:
    """Opens a channel to a service. Its certificate must have `server_name`, which `address` was resolved from."""
    return cast(grpc.aio.Channel, _open(grpc.aio, address, server_name, options))


def channel(address: str, server_name: str | None = None) -> grpc.Channel:
    return cast(grpc.Channel, _open(grpc, address, server_name))


def gateway_channel(address: str, api_key: str | None, tls: bool) -> grpc.Channel:
    """Opens a client's channel to a gateway's public gRPC API."""
    credentials = grpc.ssl_channel_credentials(read_roots(None) or None) if tls else None
    return cast(grpc.Channel, _with_metadata(_connect(grpc, address, credentials, _OPTIONS), api_key))


def auth_failure(error: grpc.RpcError) -> str | None:
    """Returns the cause if a call failed over credentials or the protocol version, which no retry will fix."""
    details = error.details() or ""
    if error.code() == grpc.StatusCode.UNAUTHENTICATED:
        return details
    if error.code() == grpc.StatusCode.UNAVAILABLE and (match := _TLS_FAULT.search(details)):
        return f"the TLS handshake failed ({match[0]}): check the certificates and the authorities on both sides"
    return None


def likely_tls_failure(error: grpc.RpcError) -> str | None:
    """Returns the likely TLS fault if the peer closed the new connection. A peer that is exiting does that once too.

    In TLS 1.3 a client's handshake has ended before its certificate is judged, and gRPC's servers give no reason.
    """
    if error.code() != grpc.StatusCode.UNAVAILABLE or not _CLOSED_AT_ONCE.search(error.details() or ""):
        return None
    security = own_security()
    if not (security.tls_cert and security.internal_tls):
        cause = "expects TLS: set --tls-cert and --tls-key here too"
    elif not security.tls_ca:
        cause = "expects mutual TLS: set --tls-ca here too"
    else:
        cause = "rejects our certificate: that must be from its --tls-ca, unexpired, and valid for clients"
    return f"it closes each new connection, so it probably {cause}"


def protocol_mismatch(metadata: Iterable[Any] | None, peer: str, own: str) -> str | None:
    """Describes the difference between a peer's version and ours, if there is one. Version 1 sends no header."""
    version = dict(tuple(entry) for entry in metadata or ()).get(_PROTOCOL_HEADER, "1")
    if version == str(PROTOCOL_VERSION):
        return None
    return (
        f"{peer} speaks version {version[:16]} of the inner protocol, and {own} version {PROTOCOL_VERSION}: "
        "run one release in a stack, and upgrade by starting a second stack"
    )


def _open(api: Any, address: str, server_name: str | None, own_options: ChannelOptions = ()) -> Any:
    security = own_security()
    credentials, options = None, list[tuple[str, Any]]((*_OPTIONS, *KEEPALIVE_OPTIONS, *own_options))
    if security.tls_cert and security.internal_tls:
        key, chain = read_identity(security) if security.tls_ca else (None, None)
        credentials = grpc.ssl_channel_credentials(read_roots(security.tls_ca, security.tls_cert), key, chain)
        if server_name:
            options.append(("grpc.ssl_target_name_override", server_name.rstrip(".")))
    return _with_metadata(_connect(api, address, credentials, options), security.cluster_token, PROTOCOL_METADATA)


def _connect(api: Any, address: str, credentials: grpc.ChannelCredentials | None, options: Any) -> Any:
    target = f"dns:///{check_address(address)}"
    if credentials:
        return api.secure_channel(target, credentials, options)
    return api.insecure_channel(target, options)


def _with_metadata(link: Any, secret: str | None, metadata: tuple[tuple[str, str], ...] = ()) -> Any:
    """Makes every call on the channel send `secret` and `metadata`.

    gRPC's call credentials need TLS, and its client interceptors would wrap every message of a stream.
    """
    if secret:
        metadata += (("authorization", f"Bearer {secret}"),)

    def method(make: Callable[..., Any], *arguments: Any, **options: Any) -> _MethodWithMetadata:
        return _MethodWithMetadata(make(*arguments, **options), metadata)

    for kind in ("unary_unary", "unary_stream", "stream_unary", "stream_stream"):
        setattr(link, kind, partial(method, getattr(link, kind)))
    return link


class _MethodWithMetadata:
    """Sends the channel's metadata and the current trace context with each call."""

    def __init__(self, method: Any, metadata: tuple[tuple[str, str], ...]) -> None:
        self._method = method
        self._metadata = metadata

    def __call__(self, *arguments: Any, metadata: Any = None, **options: Any) -> Any:
        metadata = [*self._metadata, *(metadata or ())]
        if traceparent := tracing.traceparent(get_current_span()):
            metadata.append(("traceparent", traceparent))
        return self._method(*arguments, metadata=tuple(metadata), **options)

    def __getattr__(self, variant: str) -> "_MethodWithMetadata":
        """Wraps the method's `future` and `with_call` too."""
        return _MethodWithMetadata(getattr(self._method, variant), self._metadata)


@contextmanager
def client_span(method: str, address: str) -> Iterator[None]:
    """Gives the call that is made inside a CLIENT span, if there is a current trace."""
    attributes = {"rpc.system.name": "grpc", "rpc.method": method, **tracing.server_attributes(address)}
    span = tracing.tracer_within().start_span(method, kind=SpanKind.CLIENT, attributes=attributes)
    try:
        with tracing.use_span(span):
            yield
    except grpc.aio.AioRpcError as error:
        tracing.end_span(span, error.code().name)
        raise
    finally:
        tracing.end_span(span)


def check_address(address: str) -> str:
    match = _ADDRESS.fullmatch(address)
    if not match or not 0 < int(match[1]) < 65536:
        raise ConfigError(f"{address!r} is not an address: write HOST:PORT, as in 127.0.0.1:50051 or [::1]:50051")
    return address
