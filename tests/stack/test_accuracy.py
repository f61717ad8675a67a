"""Log-probabilities that went through prefill, the store and decode, against `transformers`."""

import numpy as np
import pytest
import torch
import transformers

from splitfire.kernels.cpu.abi import supported_instruction_sets
from support.replies import chosen_logprobs, generate, request_of, story_tokens
from support.stack import serve


@pytest.mark.parametrize("isa", sorted({supported_instruction_sets()[0], "avx2"} & {*supported_instruction_sets()}))
def test_we_are_no_further_from_fp32_than_bf16_is(model_folder, isa):
    with serve(env={"SPLITFIRE_CPU_ISA": isa}) as stack:
        story = story_tokens(stack)
        requests = [request_of(story[10 * seed :][:45], 128, temperature=1, seed=seed) for seed in range(8)]
        replies = generate(stack, requests)
        decode = stack.service("decode")
    assert decode["kernels"] == f"native-{isa}"
    assert (decode["kv_tokens_received"], decode["prompt_tokens_computed"]) == (8 * 45, 0)

    def teacher_forced(dtype):
        model = transformers.AutoModelForCausalLM.from_pretrained(model_folder, dtype=dtype)
        chosen = []
        for request, reply in zip(requests, replies, strict=True):
            with torch.no_grad():
                logits = model(torch.tensor([[*request.token_ids, *reply.token_ids]])).logits[0]
            chosen.append(chosen_logprobs(logits.float().log_softmax(-1).numpy(), request, reply))
        return np.concatenate(chosen)

    exact = teacher_forced(torch.float32)
    ours = np.abs(np.concatenate([reply.logprobs for reply in replies]) - exact).mean()
    theirs = np.abs(teacher_forced(torch.bfloat16) - exact).mean()
    print(f"mean distance from fp32 over {exact.size} positions: {isa} {ours:.5f}, transformers in bf16 {theirs:.5f}")
    assert exact.size >= 1000 and ours <= theirs
