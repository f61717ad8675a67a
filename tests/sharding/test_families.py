"""Sharded stacks against `transformers`. tests/stack/test_families.py has every family at TP 2 x PP 2."""

import pytest

from splitfire.loading.source import resolve_model
from splitfire.models.families import read_spec
from support.cluster import OVER_GLOO, SMALL_POOL, layout_flags
from support.completions import generate, request_of, story_tokens, wait_until_idle
from support.models import servable_model
from support.oracle import TINY_REQUESTS, Oracle
from support.stack import serve


def check(folder, flags, requests_for=lambda stack: TINY_REQUESTS, env=None, ranks=4):
    if any(layer.mlp.has_experts for layer in read_spec(folder).layers):
        flags = (*flags, "--enable-expert-parallel")
    with serve(SMALL_POOL, *flags, model=folder, env=env) as stack:
        requests = requests_for(stack)
        completions = generate(stack, requests)
        wait_until_idle(stack)
        decode = stack.service("decode")
    # Blocks that lie before every window are never moved.
    assert len(decode["ranks"]) == ranks and decode["prompt_tokens_computed"] == 0 < decode["kv_tokens_received"]
    ours, theirs = Oracle(folder).distances(requests, completions)
    assert ours <= theirs


def test_int4_experts_in_parallel_agree_with_transformers(tmp_path):
    check(servable_model("kimi-int4", tmp_path), layout_flags(2, 2))


@pytest.mark.full
def test_more_ranks_than_kv_heads_read_what_a_pipeline_wrote(tmp_path):
    check(servable_model("qwen2", tmp_path), ("--prefill-pp=2", "--decode-tp=4"))


@pytest.mark.full
@pytest.mark.parametrize("env", [None, OVER_GLOO], ids=["shm", "gloo"])
def test_the_reference_kernels_can_be_sharded(tmp_path, env):
    check(servable_model("llama4", tmp_path), (*layout_flags(2, 2), "--kernels=reference"), env=env)


@pytest.mark.full
@pytest.mark.timeout(900)
@pytest.mark.parametrize("size", [1, 2])
def test_the_real_granite_agrees_with_transformers(size):
    def requests_for(stack):
        story = story_tokens(stack)
        return [request_of(story[10 * n :][:45], 48, temperature=n % 2, seed=n) for n in range(4)]

    folder = resolve_model("ibm-granite/granite-3.1-1b-a400m-instruct")
    check(folder, layout_flags(size, size), requests_for, ranks=size * size)
