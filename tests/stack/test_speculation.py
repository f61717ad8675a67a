"""Speculation changes no bit of a completion."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
import torch
from safetensors.torch import load_file, save_file

from splitfire.errors import ConfigError
from splitfire.tokenizer.draft_check import check_draft_model
from support.cluster import SMALL_POOL
from support.completions import generate, request_of, story_tokens, wait_until_idle
from support.models import COMMON, random_tokens, save_random_model, servable_model
from support.stack import MODEL, fetch, hooked, run, serve, wait_for

SAMPLINGS = [{"temperature": 0}, {"temperature": 0.5, "top_p": 0.95, "frequency_penalty": 0.1, "seed": 1}]


def speculating(proposer, *flags, **options):
    return serve(f"--speculate={proposer}", SMALL_POOL, *flags, env=hooked("untimed"), **options)


def assert_some_drafts_were_right(stack):
    wait_until_idle(stack)
    decode = stack.service("decode")
    assert 0 < decode["draft_tokens_accepted"] < decode["draft_tokens"]
    assert decode["kv_tokens_received"] > stack.service("prefill")["draft_tokens"] == 0
    return decode


def copying_requests(stack, completion_tokens):
    story = story_tokens(stack)
    return [request_of(story[:30] + story[:30] + story[:8], completion_tokens, **sampling) for sampling in SAMPLINGS]


def stopped_at(stack, request, stop):
    body = {"prompt": list(request.token_ids), "max_tokens": 48, "temperature": 0, "logprobs": 0, "stop": stop}
    answer = json.loads(fetch(f"{stack.url}/v1/completions", body)[1])
    return answer["choices"][0], answer["usage"]["completion_tokens"]


def test_ngram_lookup_on_a_real_model(stack):
    requests = copying_requests(stack, 48)
    with speculating("ngram", "--max-num-seqs=1") as drafting:
        assert generate(drafting, requests) == generate(stack, requests)
        decode = assert_some_drafts_were_right(drafting)
        metric = f'draft_tokens_accepted_total{{address="{decode["address"]}",role="decode"}}'
        assert f"{metric} {decode['draft_tokens_accepted']}.0" in fetch(f"{drafting.url}/metrics")[1].decode()

        choice, tokens = stopped_at(drafting, requests[0], "looking for")
        assert (choice, tokens) == stopped_at(stack, requests[0], "looking for") and choice["finish_reason"] == "stop"
        assert assert_some_drafts_were_right(drafting)["draft_tokens_accepted"] > decode["draft_tokens_accepted"]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A draft model, and a target with many more layers that change little. The draft has more padding."""
    draft, target = (servable_model("llama", tmp_path_factory.mktemp(name)) for name in ("draft", "target"))
    sizes = {"num_hidden_layers": 1, "vocab_size": COMMON["vocab_size"] + 40}
    save_random_model("llama", draft, torch.bfloat16, sizes)
    save_random_model("llama", target, torch.bfloat16, {"num_hidden_layers": 24})
    small, large = (load_file(folder / "model.safetensors") for folder in (draft, target))
    for name, tensor in large.items():
        if name in small:
            small[name].zero_()[: len(tensor)] = tensor
        elif name.endswith(("o_proj.weight", "down_proj.weight")):
            tensor *= 0.02
    for folder, tensors in ((draft, small), (target, large)):
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "new")
        (folder / "new").replace(folder / "model.safetensors")
    return draft, target


@pytest.mark.parametrize("shape", [("--decode-tp=2", "--decode-pp=2"), ()])
@pytest.mark.full
def test_a_draft_model(pair, shape):
    draft, target = pair
    requests = [request_of(random_tokens(40, at), 150, **sampling) for at, sampling in enumerate(SAMPLINGS)]
    with serve(SMALL_POOL, *shape, model=target) as plain:
        right, weight_bytes = generate(plain, requests), plain.service("decode")["weight_bytes"]
    with speculating(draft, *shape, model=target) as drafting:
        assert generate(drafting, requests, at_once=1) == right
        assert assert_some_drafts_were_right(drafting)["weight_bytes"] > weight_bytes


@pytest.mark.full
def test_a_completion_moves_between_drafting_workers(stack):
    requests = copying_requests(stack, 300)[1:]
    with speculating("ngram", "--decode-workers=2") as drafting, ThreadPoolExecutor(1) as thread:
        completions = thread.submit(generate, drafting, requests)
        busy = wait_for(lambda: [each for each in drafting.status()["services"] if each["draft_tokens_accepted"]])
        os.kill(busy[0]["pid"], signal.SIGKILL)
        assert completions.result() == generate(stack, requests)
        assert drafting.service("gateway")["failovers"] == 1


def test_another_vocabulary_is_refused_before_anything_starts(pair):
    result = run("serve", MODEL, "--port=0", "--grpc-port=0", f"--speculate={pair[0]}")
    assert result.returncode and f"--speculate {pair[0]} has another vocabulary" in " ".join(result.stderr.split())


def test_the_first_token_that_differs_is_named(pair, tmp_path):
    other = servable_model("llama", tmp_path)
    words = {"other" if at == 7 else f"w{at}": at for at in range(COMMON["vocab_size"])}
    tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0")).save(str(other / "tokenizer.json"))
    with pytest.raises(ConfigError, match="its token 7 is ' other', not ' w7'"):
        check_draft_model(str(other), pair[1])
    with pytest.raises(ConfigError, match="--speculate takes off, ngram or a draft model: the folder /missing"):
        check_draft_model("/missing", pair[1])
