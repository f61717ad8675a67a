"""Waits for the stack to become ready, and prints its progress and then its addresses."""

import http.client
import json
import shlex
import sys
import time
from contextlib import closing

from splitfire.config import LOOPBACK, GatewayConfig
from splitfire.launcher.supervisor import Supervisor
from splitfire.rpc.tls import own_certificate_context

PROBE_INTERVAL_S = 0.05
PROBE_TIMEOUT_S = 1.0
PROGRESS_INTERVAL_S = 3.0


def wait_until_ready(supervisor: Supervisor, gateway: GatewayConfig) -> bool:
    """Polls the gateway's /health until it passes. Returns False if a signal came first."""
    print(f"Loading {gateway.served_model_name}", file=sys.stderr)
    started = reported = time.monotonic()
    while supervisor.watch_start(PROBE_INTERVAL_S):
        if _get(gateway, "/health") is not None:
            return True
        if (now := time.monotonic()) - reported >= PROGRESS_INTERVAL_S:
            reported = now
            print(f"Loading for {now - started:.0f} s: waiting for {_unready_roles(gateway)}", file=sys.stderr)
    return False


def announce(gateway: GatewayConfig) -> None:
    host = _reachable_host(gateway)
    host = f"[{host}]" if ":" in host else host
    url = f"{'https' if gateway.security.tls_cert else 'http'}://{host}:{gateway.port}"
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    body = json.dumps({"model": gateway.served_model_name, "messages": messages, "max_tokens": 64})
    curl = ["curl", f"{url}/v1/chat/completions", "-H", "Content-Type: application/json", "-d", body]
    key_header = ' -H "Authorization: Bearer $KEY"' if gateway.api_keys else ""
    print(
        f"\nSplitfire is serving {gateway.served_model_name}\n"
        f"  HTTP  {url}\n"
        f"  gRPC  {host}:{gateway.grpc_port}\n\n"
        f"{shlex.join(curl)}{key_header}\n",
        flush=True,
    )


def _reachable_host(gateway: GatewayConfig) -> str:
    return {"0.0.0.0": LOOPBACK, "::": "::1"}.get(gateway.host, gateway.host)


def _unready_roles(gateway: GatewayConfig) -> str:
    services = json.loads(_get(gateway, "/status") or "{}").get("services", [])
    return ", ".join(service["role"] for service in services if service["state"] != "ready") or "gateway"


def _get(gateway: GatewayConfig, path: str) -> bytes | None:
    """Returns the body of a GET to the gateway, or None unless its status is 200."""
    headers = {"Authorization": f"Bearer {gateway.api_keys[0]}"} if gateway.api_keys else {}
    try:
        with closing(_connection(gateway)) as link:
            link.request("GET", path, headers=headers)
            response = link.getresponse()
            return response.read() if response.status == http.client.OK else None
    except (OSError, http.client.HTTPException):
        return None


def _connection(gateway: GatewayConfig) -> http.client.HTTPConnection:
    host = _reachable_host(gateway)
    if cert := gateway.security.tls_cert:
        return http.client.HTTPSConnection(
            host, gateway.port, timeout=PROBE_TIMEOUT_S, context=own_certificate_context(cert)
        )
    return http.client.HTTPConnection(host, gateway.port, PROBE_TIMEOUT_S)
