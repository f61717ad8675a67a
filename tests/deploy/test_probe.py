"""The containers' health check, against real services."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from splitfire.v1 import status_pb2, status_pb2_grpc
from support.cluster import address_of
from support.compose import tls_settings
from support.stack import running


def probe(*arguments, env):
    """Its exit status and its complaint."""
    command = [sys.executable, "-P", "-m", "splitfire.cli.probe", *map(str, arguments)]
    outcome = subprocess.run(command, env=env, capture_output=True, text=True)
    return outcome.returncode, outcome.stderr.strip()


@pytest.mark.parametrize(("name", "mutual"), [("kvstore", True), ("*.stores.example", False)])
def test_it_works_under_tls_whatever_the_certificate_names(tmp_path, name, mutual):
    env = tls_settings(tmp_path, name, mutual=mutual)[0] | {"SPLITFIRE_CLUSTER_TOKEN_FILE": str(tmp_path / "token")}
    with running("kvstore", "--port=0", "--kv-store-memory=1MiB", env=env) as store:
        port = address_of(store).rpartition(":")[2]
        assert probe(port, env=env) == probe("--live", port, env=env) == (0, "")
    status, complaint = probe(port, env=env)
    assert (status, complaint.count("\n")) == (1, 0) and "refused" in complaint


class Worker(status_pb2_grpc.StatusServiceServicer):
    state = "starting"

    def GetStatus(self, request, context):
        return status_pb2.GetStatusResponse(services=[status_pb2.ServiceStatus(role="decode", state=self.state)])


def test_a_worker_that_has_loaded_but_does_not_serve_is_live():
    server = grpc.server(ThreadPoolExecutor(1))
    status_pb2_grpc.add_StatusServiceServicer_to_server(worker := Worker(), server)
    health_pb2_grpc.add_HealthServicer_to_server(checks := health.HealthServicer(), server)
    checks.set("", health_pb2.HealthCheckResponse.NOT_SERVING)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        assert probe("--live", port, env={}) == (1, f"port {port} is still starting")
        worker.state = "refused: it serves another model"
        assert probe("--live", port, env={}) == (0, "")
        assert probe(port, env={}) == (1, f"port {port} is not serving")
    finally:
        server.stop(0).wait()
