"""What `serve` tells its user while the stack starts, and once it has."""

import http.client
import json
import shlex
import sys
import time
from contextlib import closing

from splitfire.cli.supervisor import Supervisor
from splitfire.config import LOOPBACK, GatewayConfig

PROBE_INTERVAL_S = 0.05
PROBE_TIMEOUT_S = 1.0
PROGRESS_INTERVAL_S = 3.0


def wait_until_ready(supervisor: Supervisor, gateway: GatewayConfig) -> bool:
    """False if a signal came first."""
    print(f"Loading {gateway.served_model_name}", file=sys.stderr)
    started = reported = time.monotonic()
    while supervisor.watch(PROBE_INTERVAL_S):
        if _get(gateway, "/health") is not None:
            return True
        if (now := time.monotonic()) - reported >= PROGRESS_INTERVAL_S:
            reported = now
            print(f"Loading for {now - started:.0f} s: waiting for {_unready_roles(gateway)}", file=sys.stderr)
    return False


def announce(gateway: GatewayConfig) -> None:
    host = _reachable_host(gateway)
    host = f"[{host}]" if ":" in host else host
    url = f"http://{host}:{gateway.port}"
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    body = json.dumps({"model": gateway.served_model_name, "messages": messages, "max_tokens": 64})
    curl = ["curl", f"{url}/v1/chat/completions", "-H", "Content-Type: application/json", "-d", body]
    print(
        f"\nSplitfire is serving {gateway.served_model_name}\n"
        f"  HTTP  {url}\n"
        f"  gRPC  {host}:{gateway.grpc_port}\n\n"
        f"{shlex.join(curl)}\n",
        flush=True,
    )


def _reachable_host(gateway: GatewayConfig) -> str:
    return {"0.0.0.0": LOOPBACK, "::": "::1"}.get(gateway.host, gateway.host)


def _unready_roles(gateway: GatewayConfig) -> str:
    services = json.loads(_get(gateway, "/status") or "{}").get("services", [])
    return ", ".join(service["role"] for service in services if service["state"] != "ready") or "gateway"


def _get(gateway: GatewayConfig, path: str) -> bytes | None:
    """The body of a 200, else None."""
    try:
        with closing(http.client.HTTPConnection(_reachable_host(gateway), gateway.port, PROBE_TIMEOUT_S)) as link:
            link.request("GET", path)
            response = link.getresponse()
            return response.read() if response.status == http.client.OK else None
    except (OSError, http.client.HTTPException):
        return None
