"""A container's health check: `python -m splitfire.cli.probe PORT` succeeds if the service on that gRPC port serves."""

import sys
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from splitfire.config import LOOPBACK

TIMEOUT_S = 3.0


def _main(port: str) -> None:
    with grpc.insecure_channel(f"ipv4:{LOOPBACK}:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        stub: Any = HealthStub(channel)
        try:
            status = stub.Check(HealthCheckRequest(), timeout=TIMEOUT_S).status
        except grpc.RpcError as error:
            sys.exit(f"port {port} does not answer: {error.code().name}")
    if status != HealthCheckResponse.SERVING:
        sys.exit(f"port {port} is not serving")


if __name__ == "__main__":
    _main(sys.argv[1])
