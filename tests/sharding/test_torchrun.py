"""A decode worker under `torchrun`, across two network namespaces that share no Unix socket and so no memory."""

import json
import sys

import pytest

from support.cluster import SMALL_POOL, Gateway, layout_flags
from support.models import random_tokens, servable_model
from support.network import private_network
from support.processes import children_of, is_alive
from support.stack import COMMAND, fetch, serve, wait_for

PROMPT = random_tokens(45)


def complete(gateway, model, temperature):
    """Over HTTP, since gRPC's threads may belong to another namespace."""
    body = {
        "prompt": PROMPT,
        "max_tokens": 24,
        "temperature": temperature,
        "seed": 1,
        "logprobs": 0,
        "ignore_eos": True,
    }
    status, answer = fetch(
        f"{gateway.url}/v1/completions", body | {"model": str(model), "cache_salt": str(temperature)}
    )
    assert status == 200, answer
    return json.loads(answer)["choices"][0]["logprobs"]


CASES = [(2, 2, "shm", "cut"), (2, 1, "gloo", "terminate"), (1, 2, "", "kill")]


@pytest.mark.parametrize(("tp", "pp", "reductions", "ending"), CASES)
@pytest.mark.full
def test_a_worker_spans_two_hosts_and_ends_on_both(tmp_path, tp, pp, reductions, ending):
    model = servable_model("llama", tmp_path / "model")
    with private_network(tmp_path) as network:
        hosts = near, far = network.add_host(), network.add_host()
        here = f"--host={near.address}"
        store, prefill, decode = (f"{near.address}:{port}" for port in (8103, 8101, 8102))
        worker_flags = (str(model), here, f"--kvstore={store}", SMALL_POOL)
        network.start(near, [*COMMAND, "kvstore", here, "--kv-store-memory=64MiB"])
        network.start(near, [*COMMAND, "prefill", *worker_flags])
        torchrun = [sys.executable, "-P", "-m", "torch.distributed.run", "--nnodes=2", f"--master-addr={near.address}"]
        torchrun += [f"--nproc-per-node={tp * pp // 2}"]
        splitfire = ["-m", "splitfire", "decode", *worker_flags, *layout_flags(tp, pp)]
        nodes = [network.start(host, [*torchrun, f"--node-rank={n}", *splitfire]) for n, host in enumerate(hosts)]
        addresses = (f"--prefill={prefill}", f"--decode={decode}", f"--kvstore={store}")
        gateway = Gateway(network.start(near, [*COMMAND, "gateway", str(model), here, *addresses]))

        completions = [complete(gateway, model, temperature) for temperature in (0, 1)]
        status, ranks = gateway.service("decode"), [rank for node in nodes for rank in children_of(node)]
        assert (status["kv_tokens_received"], status["prompt_tokens_computed"]) == (2 * len(PROMPT), 0)
        assert status["reductions"] == reductions
        assert {rank["pid"] for rank in status["ranks"]} == {rank.pid for rank in ranks} and len(ranks) == tp * pp

        if ending == "cut":
            network.cut(far)
        else:
            getattr(ranks[-1], ending)()
        wait_for(lambda: not any(map(is_alive, ranks)))
        if ending == "terminate":
            assert [node.process.wait(60) for node in nodes] == [0, 0]
        elif ending == "kill":
            assert "rank 1 has died" in nodes[0].log()
        else:
            assert all("is stopped or cut off" in node.log() for node in nodes)
    with serve("--prefill-workers=0", SMALL_POOL, model=model) as unsharded:
        assert completions == [complete(unsharded, model, temperature) for temperature in (0, 1)]
