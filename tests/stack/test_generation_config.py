"""generation_config.json, from the file to the kernels."""

import json

import grpc
import torch
from transformers import AutoModelForCausalLM

from splitfire.v1.gateway_pb2 import GenerateRequest
from splitfire.v1.gateway_pb2_grpc import GatewayServiceStub
from support.stack import fetch, serve
from support.tiny_model import tiny_model

PROMPT = [500, 600, 700]


def test_a_stack_generates_what_transformers_does():
    with tiny_model() as folder:
        # The end token would win at once, and otherwise 800 and 801, were it not for the other fields.
        biases = [[[2], 900.0], [[800], 600.0], [[801], 500.0], [[802], 400.0], [[803], 300.0], [[804], 200.0]]
        config = {"do_sample": False, "eos_token_id": 2, "max_new_tokens": 20, "min_new_tokens": 6}
        config |= {"sequence_bias": biases, "suppress_tokens": [800, *range(17, 300)], "begin_suppress_tokens": [801]}
        config |= {"bad_words_ids": [[802, 801]], "no_repeat_ngram_size": 2}
        (folder / "generation_config.json").write_text(json.dumps(config))
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        expected = model.generate(torch.tensor([PROMPT]))[0, len(PROMPT) :].tolist()
        assert expected == [802, 802, 803, 801, 801, 802, 2]
        with serve(model=folder) as stack, grpc.insecure_channel(stack.grpc_address) as channel:
            pieces = GatewayServiceStub(channel).Generate(GenerateRequest(token_ids=PROMPT))
            assert [token_id for piece in pieces for token_id in piece.token_ids] == expected
            # Only a suppressed token spells this.
            answer = json.loads(fetch(f"{stack.url}/v1/completions", {"prompt": PROMPT, "guided_regex": "7"})[1])
            assert (answer["choices"][0]["text"], answer["choices"][0]["finish_reason"]) == ("7", "stop")
