"""The containers' health check, against real services."""

import subprocess
import sys

import pytest

from splitfire.v1 import worker_pb2
from support.cluster import address_of
from support.compose import tls_settings
from support.stack import running, wait_for
from support.worker_process import fake_worker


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


def test_a_worker_that_is_loading_is_not_live():
    with fake_worker("decode", fault="endless load") as worker:
        port = worker.status().address.rpartition(":")[2]
        assert probe("--live", port, env={}) == (1, f"port {port} is still starting")


def test_a_refused_worker_is_live_but_not_healthy():
    with fake_worker("decode") as worker:
        port = worker.status().address.rpartition(":")[2]

        def is_unhealthy():  # a refusal lapses, so it is repeated as a gateway would
            worker.stub.Refuse(worker_pb2.RefuseRequest(reason="it serves another model"))
            return probe(port, env={}) == (1, f"port {port} is not serving")

        wait_for(is_unhealthy)
        assert probe("--live", port, env={}) == (0, "")
