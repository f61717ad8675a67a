"""`POST /reset_prefix_cache` erases the KV of workers, stores and disks."""

import json
import os
import signal

import pytest

from support.cluster import SMALL_POOL
from support.fake_worker import FakeWorker, gateway_for
from support.models import random_tokens, servable_model
from support.stack import fetch, serve, wait_for


def test_nothing_is_cached_afterwards(tmp_path):
    model, disk = servable_model("llama", tmp_path / "model"), tmp_path / "kv"
    with serve(SMALL_POOL, "--kv-store-memory=16MiB", "--kv-stores=2", f"--kv-dir={disk}", model=model) as stack:

        def cached_tokens():
            body = {"prompt": random_tokens(500), "max_tokens": 70, "temperature": 0, "ignore_eos": True}
            usage = json.loads(fetch(f"{stack.url}/v1/completions", body)[1])["usage"]
            return usage["prompt_tokens_details"]["cached_tokens"]

        def block_files():
            return [path for path in disk.rglob("*") if path.is_file() and path.stat().st_size > 1000]

        for _ in range(2):
            assert cached_tokens() == 0
            wait_for(block_files)
            assert cached_tokens() >= 480
            assert fetch(f"{stack.url}/reset_prefix_cache", {})[0] == 200
            assert [each["blocks_cached"] + each["disk_blocks"] for each in stack.status()["services"]] == [0] * 5
            assert not block_files()
        os.kill(stack.service("kvstore")["pid"], signal.SIGKILL)
        wait_for(lambda: "restarting" in stack.log())
        wait_for(lambda: {each["state"] for each in stack.status()["services"]} == {"ready"})
        assert cached_tokens() == 0


@pytest.mark.parametrize(
    ("keys", "statuses"),
    [(["a"], {"": 401, "a": 503, "token": 503}), (["a", "b"], {"": 401, "a": 403, "token": 503})],
)
def test_it_takes_the_only_key_or_the_cluster_token_and_names_what_it_could_not_erase(keys, statuses, monkeypatch):
    monkeypatch.setenv("SPLITFIRE_CLUSTER_TOKEN", "token")
    with FakeWorker() as worker, gateway_for(worker, flags=("--api-key", *keys)) as gateway:  # it cannot erase
        for secret, expected in statuses.items():
            status, body = fetch(f"{gateway.url}/reset_prefix_cache", {}, {"authorization": f"Bearer {secret}"})
            assert (status, worker.address in body.decode()) == (expected, expected == 503)
