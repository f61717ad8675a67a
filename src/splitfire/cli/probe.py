"""A container's health check: `python -m splitfire.cli.probe [--live] PORT`, for the service on that gRPC port.

It takes the certificates and the cluster token from the SPLITFIRE_* variables that the service itself was given.
"""

import argparse
import os
import socket
import sys
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from splitfire.config import LOOPBACK, Security
from splitfire.errors import SplitfireError
from splitfire.process.credentials import chosen_token, set_security
from splitfire.rpc import channels
from splitfire.rpc.tls import own_certificate_context
from splitfire.v1.status_pb2 import GetStatusRequest
from splitfire.v1.status_pb2_grpc import StatusServiceStub

TIMEOUT_S = 3.0


def _security(with_token: bool) -> Security:
    names = ("CLUSTER_TOKEN_FILE", "TLS_CERT", "TLS_KEY", "TLS_CA")
    token_file, cert, key, ca = (os.environ.get(f"SPLITFIRE_{name}") or None for name in names)
    return Security(chosen_token(Path(token_file) if token_file else None) if with_token else None, cert, key, ca)


def _certified_name(port: int, security: Security) -> str | None:
    """Returns a name that the service's certificate is valid for. gRPC needs one, and loopback is seldom listed."""
    if not security.tls_cert:
        return None
    context = own_certificate_context(security.tls_cert)
    context.load_cert_chain(security.tls_cert, security.tls_key)
    context.set_alpn_protocols(["h2"])
    with context.wrap_socket(socket.create_connection((LOOPBACK, port), TIMEOUT_S)) as link:
        certificate: Any = link.getpeercert()
    fields = [*certificate.get("subjectAltName", ()), *(field for part in certificate["subject"] for field in part)]
    names = [value for kind, value in fields if kind in ("DNS", "IP Address", "commonName")]
    return names[0].replace("*", "any") if names else None


def _fault(port: int, live: bool) -> str | None:
    """Returns what is wrong with the service, if anything."""
    set_security(security := _security(with_token=live))
    with channels.channel(f"{LOOPBACK}:{port}", _certified_name(port, security)) as channel:
        if live:
            status: Any = StatusServiceStub(channel)
            state = status.GetStatus(GetStatusRequest(), timeout=TIMEOUT_S).services[0].state
            return "is still starting" if state == "starting" else None
        health: Any = HealthStub(channel)
        serving = health.Check(HealthCheckRequest(), timeout=TIMEOUT_S).status == HealthCheckResponse.SERVING
        return None if serving else "is not serving"


def _main() -> None:
    parser = argparse.ArgumentParser(description="Succeeds if the service on this gRPC port serves.")
    parser.add_argument("port", type=int)
    parser.add_argument(
        "--live", action="store_true", help="succeed if a worker or a store has started and answers, serving or not"
    )
    arguments = parser.parse_args()
    try:
        fault = _fault(arguments.port, arguments.live)
    except grpc.RpcError as error:
        fault = f"does not answer: {channels.auth_failure(error) or error.code().name}"
    except (SplitfireError, OSError) as error:
        fault = f"cannot be checked: {error}"
    if fault:
        sys.exit(f"port {arguments.port} {fault}")


if __name__ == "__main__":
    _main()
