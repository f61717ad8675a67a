"""Log-probabilities that went through prefill, the store and decode, against `transformers`."""

import pytest

from splitfire.kernels.cpu.abi import supported_instruction_sets
from support.completions import generate, request_of, story_tokens
from support.oracle import Oracle
from support.stack import serve


@pytest.mark.full
@pytest.mark.parametrize("isa", sorted({supported_instruction_sets()[0], "avx2"} & {*supported_instruction_sets()}))
def test_we_are_no_further_from_fp32_than_bf16_is(model_folder, isa):
    with serve(env={"SPLITFIRE_CPU_ISA": isa}) as stack:
        story = story_tokens(stack)
        requests = [request_of(story[10 * seed :][:45], 128, temperature=1, seed=seed) for seed in range(8)]
        completions = generate(stack, requests)
        decode = stack.service("decode")
    assert decode["kernels"] == f"native-{isa}"
    assert (decode["kv_tokens_received"], decode["prompt_tokens_computed"]) == (8 * 45, 0)
    ours, theirs = Oracle(model_folder).distances(requests, completions)
    print(f"mean distance from fp32 over {8 * 128} positions: {isa} {ours:.5f}, transformers in bf16 {theirs:.5f}")
    assert ours <= theirs
