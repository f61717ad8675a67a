"""A completion's tokens and log-probabilities do not depend on the way that it took through the stack."""

from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass

import psutil
import pytest

from splitfire.kv.keys import BLOCK_TOKENS
from support.cluster import FULL
from support.completions import generate, request_of, story_tokens, wait_until_idle
from support.stack import run, serve, stressed

COMPLETION_TOKENS = (
    82  # far more than the one spare block that admission leaves a completion, so that small pools preempt
)
PENALISED = {"temperature": 0.9, "top_p": 0.95, "repetition_penalty": 1.2, "frequency_penalty": 0.4}
RESTRICTED = {"presence_penalty": 0.8, "allowed_token_ids": range(20_000), "bad_words": ["and", "of the", "I was"]}
SAMPLINGS = [{"temperature": 0}, PENALISED, {"temperature": 0, **RESTRICTED}, {"temperature": 1}]


@dataclass(frozen=True)
class Baseline:
    requests: list
    completions: list
    prompt_tokens: int

    def check(self, stack, salt=""):
        """Sends all the requests at once."""
        completions = generate(stack, self.requests, salt)
        assert completions == self.completions
        wait_until_idle(stack)
        return completions


@pytest.fixture(scope="module")
def alone(stack):
    """16 requests that ran one at a time, uncached. No two prompts are equally long."""
    story = story_tokens(stack)
    requests = [request_of(story[4 * i :][: 49 + i], COMPLETION_TOKENS, seed=i, **SAMPLINGS[i % 4]) for i in range(16)]
    before = stack.service("decode")
    completions = generate(stack, requests, "alone", at_once=1)
    prompt_tokens = sum(len(request.token_ids) for request in requests)
    assert_handed_over(stack, prompt_tokens, before)
    assert not any(completion.cached_tokens for completion in completions)
    assert len({completion.text for completion in completions}) == 16
    return Baseline(requests, completions, prompt_tokens)


@pytest.fixture(scope="module")
def few(alone):
    """One for each kind of sampling, where a crowd is not the point."""
    requests = alone.requests if FULL else alone.requests[: len(SAMPLINGS)]
    return Baseline(requests, alone.completions[: len(requests)], sum(len(request.token_ids) for request in requests))


def assert_handed_over(stack, prompt_tokens, before=None):
    """Decode received the KV of every prompt, computed none, and preempted nothing."""
    after = stack.service("decode")
    names = ("kv_tokens_received", "prompt_tokens_computed", "preemptions")
    assert [after[name] - (before[name] if before else 0) for name in names] == [prompt_tokens, 0, 0]


def test_among_fifteen_others(stack, alone):
    before = stack.service("decode")
    with ThreadPoolExecutor(1) as thread:
        checked = thread.submit(alone.check, stack, "together")
        most = 0
        while not wait([checked], 0.02).done:
            most = max(most, stack.service("gateway")["requests"])
    assert most == 16 and not any(completion.cached_tokens for completion in checked.result())
    assert_handed_over(stack, alone.prompt_tokens, before)
    assert stack.service("decode")["transport"] == "shm"


def test_cached(stack, alone):
    for request, completion in zip(alone.requests, alone.check(stack, "alone"), strict=True):
        assert completion.cached_tokens >= (len(request.token_ids) - 1) // BLOCK_TOKENS * BLOCK_TOKENS > 0


def test_with_no_prefill_worker_and_odd_chunks(few):
    with serve("--prefill-workers=0", "--max-num-batched-tokens=37") as stack:
        few.check(stack)
        decode = stack.service("decode")
    assert (decode["kv_tokens_received"], decode["prompt_tokens_computed"]) == (0, few.prompt_tokens)


def test_with_overlapped_steps_and_garbage_in_new_pages(few):
    with serve(env=stressed()) as stack:
        few.check(stack)
        assert_handed_over(stack, few.prompt_tokens)
        assert stack.log().count("garbage; asynchronous: True") == 2


@pytest.mark.full
def test_over_grpc(few):
    with serve("--kv-transport=grpc") as stack:
        few.check(stack)
        assert_handed_over(stack, few.prompt_tokens)
        assert stack.service("prefill")["transport"] == stack.service("decode")["transport"] == "grpc"


@pytest.mark.full
def test_preempted_and_fetched_again(alone):
    with serve("--kv-cache-memory=10MiB") as stack:
        alone.check(stack)
        decode = stack.service("decode")
    assert decode["preemptions"] > 0 and decode["kv_tokens_received"] > alone.prompt_tokens


@pytest.mark.full
def test_preempted_and_recomputed(alone):
    with serve("--kv-cache-memory=10MiB", "--kv-store-memory=1MiB", "--prefill-workers=0") as stack:
        alone.check(stack)
        decode = stack.service("decode")
    assert decode["preemptions"] > 0 and decode["prompt_tokens_computed"] > alone.prompt_tokens


@pytest.mark.full
def test_dense_weights_which_are_larger(stack, few):
    with serve("--weights=dense") as dense:
        few.check(dense)
        assert stack.service("decode")["weight_bytes"] <= 0.76 * dense.service("decode")["weight_bytes"]


@pytest.mark.full
def test_on_one_thread(alone):
    with serve("--threads=1") as stack:
        worker = psutil.Process(stack.service("decode")["pid"])
        before_s = {thread.id: thread.user_time for thread in worker.threads()}
        alone.check(stack)
        used_s = sorted(thread.user_time - before_s.get(thread.id, 0) for thread in worker.threads())
    assert used_s[-2] < used_s[-1] / 4


@pytest.mark.full
def test_from_a_packed_folder(few, model_folder, tmp_path):
    packed = run("pack", model_folder, tmp_path / "packed")
    assert packed.returncode == 0, packed.stderr
    # An empty cache, or the entry made from the original checkpoint would serve.
    with serve(model=tmp_path / "packed", env={"SPLITFIRE_CACHE_DIR": str(tmp_path)}) as stack:
        few.check(stack)
        assert_handed_over(stack, few.prompt_tokens)
    assert len(list(tmp_path.glob("weights/*.blobs"))) == 1
