"""The cache of a whole stack, on disk and over several stores."""

import json
import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import pytest

from support.stack import fetch, serve, wait_for

PROMPT = [100 + index * 7919 % 40_000 for index in range(2000)]
BLOCKS = len(PROMPT) // 32


def complete(stack):
    """The completion, to the bit, and how much of the prompt was cached."""
    body = {"prompt": PROMPT, "max_tokens": 8, "temperature": 0, "logprobs": 1, "ignore_eos": True}
    status, answer = fetch(f"{stack.url}/v1/completions", body)
    assert status == 200, answer
    answer = json.loads(answer)
    return answer["choices"], answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def services(stack, *roles):
    return [service for service in stack.status()["services"] if service["role"] in roles]


def total(stack, name, *roles):
    return sum(service[name] for service in services(stack, *roles))


def kill(stack):
    for pid in (stack.process.pid, *(service["pid"] for service in stack.status()["services"])):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


@pytest.mark.full
def test_a_prompt_outlasts_a_kill_and_losses_cost_only_their_share(tmp_path):
    flags = (f"--kv-dir={tmp_path}", "--kv-cache-memory=64MiB", "--kv-store-memory=128MiB")
    with serve(*flags, "--kv-stores=3") as stack:
        completion, cached = complete(stack)
        assert (cached, total(stack, "prompt_tokens_computed", "decode")) == (0, 0)
        wait_for(lambda: total(stack, "disk_blocks", "kvstore") == BLOCKS + 1)
        assert b"splitfire_disk_blocks_written_total{" in fetch(f"{stack.url}/metrics")[1]
        kill(stack)

    with serve(*flags, "--kv-stores=3") as stack:
        assert complete(stack) == (completion, BLOCKS * 32)
        assert total(stack, "disk_blocks_read", "kvstore") == BLOCKS
        kill(stack)

    with serve(*flags, "--kv-stores=2", "--prefill-pp=2") as stack:
        answer, cached = complete(stack)
        assert (answer, cached) == (completion, BLOCKS * 32)  # the two have taken over the third's blocks
        assert not (tmp_path / "store-3").exists()
        assert total(stack, "prompt_tokens_computed", "prefill", "decode") == len(PROMPT) - cached
        kill(stack)

    shutil.rmtree(tmp_path / "store-2")
    with serve(*flags, "--kv-stores=2") as stack:
        wait_for(lambda: {store["disk_state"] for store in services(stack, "kvstore")} == {"on"})
        kept_tokens = 32 * total(stack, "disk_blocks", "kvstore")
        answer, cached = complete(stack)
        assert answer == completion
        assert 0 <= kept_tokens - cached <= 32  # the partial block may be among those kept
        assert total(stack, "prompt_tokens_computed", "prefill", "decode") == len(PROMPT) - cached
        kill(stack)

    for path in filter(Path.is_file, tmp_path.rglob("*")):
        with path.open("r+b") as file:
            file.seek(path.stat().st_size // 2)
            file.write(b"damage")
    with serve(*flags) as stack:
        assert complete(stack) == (completion, 0)
        assert total(stack, "disk_blocks_damaged", "kvstore") > 0
