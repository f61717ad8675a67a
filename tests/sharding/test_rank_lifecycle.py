"""How a worker of several ranks starts, refuses to, and ends."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

from support.cluster import OVER_GLOO, SMALL_POOL, address_of, gateway_of, layout_flags
from support.completions import generate, request_of
from support.models import edited, random_tokens, servable_model
from support.processes import children_of, is_alive
from support.stack import run, running, wait_for

ALONE = ("--port=0", "--kvstore=none", SMALL_POOL)
LONG = request_of(random_tokens(8), 1000, temperature=0)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return servable_model("llama", tmp_path_factory.mktemp("llama"))


@contextmanager
def worker_of(model, tp, pp, env=None):
    """Also gives its ranks' processes, in order."""
    with running("decode", str(model), *ALONE, *layout_flags(tp, pp), env=env) as worker:
        address_of(worker)
        others = sorted(children_of(worker), key=lambda child: child.cmdline()[-1])
        yield worker, [psutil.Process(worker.process.pid), *others]


def ends(worker, ranks):
    status = worker.process.wait(30)
    wait_for(lambda: not any(map(is_alive, ranks)))
    return status


def test_a_rank_that_dies_in_a_step_ends_the_worker(model):
    with worker_of(model, 2, 2) as (worker, ranks), ThreadPoolExecutor() as threads:
        with gateway_of(model, address_of(worker)) as gateway:
            threads.submit(generate, gateway, [LONG] * 64, at_once=4)
            wait_for(lambda: all(rank["busy_seconds"] for rank in gateway.service("decode")["ranks"]))
            assert gateway.service("decode")["requests"]
            ranks[3].kill()
            assert ends(worker, ranks) == 1
        assert "rank 3 has died" in worker.log() and "Traceback" not in worker.log()


@pytest.mark.full
def test_a_rank_that_is_stopped_while_idle_ends_the_worker_and_so_does_rank_0(model):
    with worker_of(model, 1, 2) as (first, first_ranks), worker_of(model, 1, 2) as (second, second_ranks):
        first_ranks[1].suspend()
        second_ranks[0].suspend()
        assert ends(first, first_ranks) == 1 and "rank 1 is stopped or cut off" in first.log()
        wait_for(lambda: not is_alive(second_ranks[1]))
        second_ranks[0].resume()
        assert ends(second, second_ranks) == 1 and "rank 0 is stopped or cut off" in second.log()


@pytest.mark.full
def test_not_even_a_stopped_rank_outlives_rank_0(model):
    with worker_of(model, 1, 2) as (worker, ranks):
        assert not any("torch" in region.path for rank in ranks for region in rank.memory_maps())
        ranks[1].suspend()
        ranks[0].kill()
        assert ends(worker, ranks) == -signal.SIGKILL


@pytest.mark.full
def test_ranks_listen_on_loopback_only_show_no_secret_and_stop_together(model, tmp_path):
    (tmp_path / "token").write_text("open-sesame")
    env = OVER_GLOO | {"SPLITFIRE_CLUSTER_TOKEN_FILE": str(tmp_path / "token")}
    with worker_of(model, 2, 1, env) as (worker, ranks):
        listening = [each.laddr.ip for rank in ranks for each in rank.net_connections() if each.status == "LISTEN"]
        # gRPC, the rendezvous store, and gloo in each rank.
        assert len(listening) == 4 and {ip.removeprefix("::ffff:") for ip in listening} == {"127.0.0.1"}
        assert "sesame" not in repr((ranks[1].cmdline(), ranks[1].environ()))
        ranks[1].terminate()
        assert ends(worker, ranks) == 0 and "error" not in worker.log()


@pytest.mark.parametrize(
    ("flags", "env", "cause"),
    [
        (layout_flags(7, 1), {}, "It can take"),
        ((*layout_flags(2, 1), "--kv-cache-memory=1KiB"), {}, "--kv-cache-memory is too small"),
        (layout_flags(2, 1), {"SPLITFIRE_RANK_TRANSPORT": "mpi"}, "SPLITFIRE_RANK_TRANSPORT is 'mpi'"),
        (
            layout_flags(2, 1),
            {"RANK": "1", "WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"},
            "torchrun started 3 ranks",
        ),
    ],
)
@pytest.mark.full
def test_a_refusal_is_one_line(model, flags, env, cause):
    result = run("decode", model, *ALONE, *flags, env=env)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and cause in line


@pytest.mark.parametrize("fault", ["weights", "files"])
@pytest.mark.full
def test_a_rank_of_another_host_that_has_another_model_is_refused_by_name(model, tmp_path, fault):
    (weights,) = edited(model, tmp_path).glob("*.safetensors")
    data = weights.read_bytes()
    weights.write_bytes(data[:-2] + (bytes([data[-2] ^ 1, data[-1]]) if fault == "weights" else b""))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    with running("decode", str(tmp_path), *ALONE, *layout_flags(2, 1), env=env | {"RANK": "1"}) as other:
        result = run("decode", model, *ALONE, *layout_flags(2, 1), env=env | {"RANK": "0"})
        assert other.process.wait(30) == result.returncode == 1
    cause = "ranks 0 and 1 differ in their weights" if fault == "weights" else f"rank 1: {weights}"
    assert result.stderr.splitlines()[-1].startswith(f"error: {cause}") and "Traceback" not in result.stderr
