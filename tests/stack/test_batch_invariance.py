"""`--no-batch-invariant` in a fleet on CPUs, where it changes no arithmetic."""

import json
from types import SimpleNamespace

import pytest

from support.cluster import SMALL_POOL, address_of, logged
from support.completions import generate, request_of
from support.fake_worker import gateway_for
from support.models import random_tokens, servable_model
from support.stack import fetch, running, serve

pytestmark = pytest.mark.full


def test_it_has_its_own_blocks_and_fingerprint_and_the_same_tokens(tmp_path):
    model, request = servable_model("llama", tmp_path / "model"), request_of(random_tokens(200), 4, seed=1)

    def start(*flags):
        with serve(SMALL_POOL, f"--kv-dir={tmp_path / 'kv'}", "--prefill-workers=0", *flags, model=model) as stack:
            [completion], status = generate(stack, [request]), stack.service("decode")
            _, body = fetch(f"{stack.url}/v1/completions", {"prompt": [1, 2], "max_tokens": 1})
        return (
            completion,
            json.loads(body)["system_fingerprint"],
            status["batch_invariant"],
            status["kv_tokens_received"] > 0,
        )

    completions, fingerprints, *facts = zip(start("--no-batch-invariant"), start(), start(), strict=True)
    assert facts == [(False, True, True), (False, False, True)]
    assert completions[0] == completions[1] and fingerprints[0] != fingerprints[1] == fingerprints[2]


def test_a_gateway_refuses_a_worker_with_the_other_setting(tmp_path, monkeypatch):
    monkeypatch.setenv("SPLITFIRE_CLUSTER_TOKEN", "token")
    model, listing = servable_model("llama", tmp_path / "model"), tmp_path / "workers"
    command = ("decode", str(model), "--port=0", "--kvstore=none", SMALL_POOL)
    with running(*command) as first, running(*command, env={"SPLITFIRE_BATCH_INVARIANT": "false"}) as second:
        listing.write_text(address_of(first))
        with gateway_for(SimpleNamespace(role="decode", address=f"@{listing}"), model=model):
            listing.write_text(f"{address_of(first)} {address_of(second)}")
            logged(second, r"differs from the first decode worker in --no-batch-invariant")
