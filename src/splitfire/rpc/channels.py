"""Channels between our own services."""

import re

import grpc

from splitfire.errors import ConfigError

# A peer that has vanished or is frozen is noticed in 10 s, not after TCP's minutes.
KEEPALIVE_OPTIONS = (
    ("grpc.keepalive_time_ms", 5_000),
    ("grpc.keepalive_timeout_ms", 5_000),
    ("grpc.http2.ping_timeout_ms", 5_000),
    ("grpc.http2.max_pings_without_data", 0),
)

_OPTIONS = (
    *KEEPALIVE_OPTIONS,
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


def join_address(host: str, port: int) -> str:
    """HOST:PORT, with an IPv6 literal in brackets."""
    host = host.strip("[]")
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def aio_channel(address: str) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(_target(address), _OPTIONS)


def channel(address: str) -> grpc.Channel:
    return grpc.insecure_channel(_target(address), _OPTIONS)


def _target(address: str) -> str:
    match = _ADDRESS.fullmatch(address)
    if not match or not 0 < int(match[1]) < 65536:
        raise ConfigError(f"{address!r} is not an address: write HOST:PORT, as in 127.0.0.1:50051 or [::1]:50051")
    return f"dns:///{address}"
