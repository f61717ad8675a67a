"""Channels between our own services."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import grpc

from splitfire.errors import ConfigError
from splitfire.rpc import own
from splitfire.rpc.protocol import PROTOCOL_METADATA
from splitfire.rpc.tls import read_identity, read_roots
from splitfire.telemetry import tracing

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
    """HOST:PORT, with an IPv6 literal in brackets."""
    host = host.strip("[]")
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def aio_channel(address: str, server_name: str | None = None) -> grpc.aio.Channel:
    """`server_name` is the DNS name that `address` was resolved from, which the peer's certificate must have."""
    return cast(grpc.aio.Channel, _open(grpc.aio, address, server_name))


def channel(address: str, server_name: str | None = None) -> grpc.Channel:
    return cast(grpc.Channel, _open(grpc, address, server_name))


def front_door_channel(address: str, api_key: str | None, tls: bool) -> grpc.Channel:
    """A client's channel to a gateway."""
    credentials = grpc.ssl_channel_credentials(read_roots(None) or None) if tls else None
    return cast(grpc.Channel, _signed(_connect(grpc, address, credentials, _OPTIONS), api_key))


def refusal_of(error: grpc.RpcError) -> str | None:
    """The cause, if a call failed over credentials or the protocol's version, which no retry will mend."""
    details = error.details() or ""
    if error.code() == grpc.StatusCode.UNAUTHENTICATED:
        return details
    if error.code() == grpc.StatusCode.UNAVAILABLE and (match := _TLS_FAULT.search(details)):
        return f"the TLS handshake failed ({match[0]}): check the certificates and the authorities on both sides"
    return None


def doubt_of(error: grpc.RpcError) -> str | None:
    """The likely cause, if the peer hung up as we connected, and keeps doing so. One that is exiting does it once.

    In TLS 1.3 a client's handshake has ended before its certificate is judged, and gRPC's servers give no reason.
    """
    if error.code() != grpc.StatusCode.UNAVAILABLE or not _CLOSED_AT_ONCE.search(error.details() or ""):
        return None
    security = own.security()
    if not (security.tls_cert and security.inner_tls):
        cause = "expects TLS: set --tls-cert and --tls-key here too"
    elif not security.tls_ca:
        cause = "expects mutual TLS: set --tls-ca here too"
    else:
        cause = "rejects our certificate: that must be from its --tls-ca, unexpired, and valid for clients"
    return f"it closes each new connection, so it probably {cause}"


def _open(api: Any, address: str, server_name: str | None) -> Any:
    security = own.security()
    credentials, options = None, list[tuple[str, Any]]((*_OPTIONS, *KEEPALIVE_OPTIONS))
    if security.tls_cert and security.inner_tls:
        key, chain = read_identity(security) if security.tls_ca else (None, None)
        credentials = grpc.ssl_channel_credentials(read_roots(security.tls_ca, security.tls_cert), key, chain)
        if server_name:
            options.append(("grpc.ssl_target_name_override", server_name.rstrip(".")))
    return _signed(_connect(api, address, credentials, options), security.cluster_token, PROTOCOL_METADATA)


def _connect(api: Any, address: str, credentials: grpc.ChannelCredentials | None, options: Any) -> Any:
    target = f"dns:///{check_address(address)}"
    if credentials:
        return api.secure_channel(target, credentials, options)
    return api.insecure_channel(target, options)


def _signed(link: Any, secret: str | None, metadata: tuple[tuple[str, str], ...] = ()) -> Any:
    """gRPC's call credentials need TLS, and its client interceptors would wrap every message of a stream."""
    if secret:
        metadata += (("authorization", f"Bearer {secret}"),)

    def method(make: Callable[..., Any], *arguments: Any, **options: Any) -> _SignedMethod:
        return _SignedMethod(make(*arguments, **options), metadata)

    for kind in ("unary_unary", "unary_stream", "stream_unary", "stream_stream"):
        setattr(link, kind, partial(method, getattr(link, kind)))
    return link


class _SignedMethod:
    """Sends the channel's metadata and the current trace context with each call."""

    def __init__(self, method: Any, metadata: tuple[tuple[str, str], ...]) -> None:
        self._method = method
        self._metadata = metadata

    def __call__(self, *arguments: Any, metadata: Any = None, **options: Any) -> Any:
        metadata = [*self._metadata, *(metadata or ())]
        if traceparent := tracing.current().traceparent:
            metadata.append(("traceparent", traceparent))
        return self._method(*arguments, metadata=tuple(metadata), **options)

    def __getattr__(self, variant: str) -> "_SignedMethod":
        """`future` and `with_call`."""
        return _SignedMethod(getattr(self._method, variant), self._metadata)


def check_address(address: str) -> str:
    match = _ADDRESS.fullmatch(address)
    if not match or not 0 < int(match[1]) < 65536:
        raise ConfigError(f"{address!r} is not an address: write HOST:PORT, as in 127.0.0.1:50051 or [::1]:50051")
    return address
