"""Qwen3.5 and Qwen3-Next through the whole stack, on tiny checkpoints with the published head dims."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest

from splitfire.kernels.formats import Storage
from splitfire.models.families import read_spec
from splitfire.models.shard import Shard
from support.cluster import FULL
from support.completions import STORY, generate, request_of, wait_until_idle
from support.grammars import save_byte_tokenizer
from support.models import HYBRIDS, edited, random_tokens, servable_model
from support.oracle import TINY_REQUESTS, Oracle
from support.stack import fetch, hooked, serve, stressed, wait_for

POOL = "--kv-cache-memory=256MiB"
PENALISED = {"temperature": 0.9, "seed": 5, "frequency_penalty": 0.3}
LOOPING = random_tokens(9, 9) * 6
REQUESTS = [
    *TINY_REQUESTS,
    request_of(random_tokens(96, 96), 100, **PENALISED),
    # The bias leaves two tokens to choose from, so that n-grams repeat.
    request_of(LOOPING, 100, temperature=0, logit_bias=dict.fromkeys(LOOPING[:2], 100), frequency_penalty=0.1),
]
# As Qwen's does, it drops a past turn's reasoning, so that a turn's prompt is no prefix of the next one's.
TEMPLATE = """{% for m in messages %}<|call|>{{ m.role }}
{{ m.content }}<|eot|>{% endfor %}{% if add_generation_prompt %}<|call|>assistant
<think>

</think>

{% endif %}"""


@dataclass(frozen=True)
class Model:
    folder: Path
    alone: list  # each request's completion, from a stack that ran nothing else and had nothing cached


@pytest.fixture(scope="module", params=HYBRIDS if FULL else ["qwen3.5-moe"])
def model(request, tmp_path_factory):
    folder = servable_model(request.param, tmp_path_factory.mktemp("hybrid"))
    with serve(POOL, model=folder) as stack:
        alone = generate(stack, REQUESTS, at_once=1)
        decode = stack.service("decode")
        assert decode["prompt_tokens_computed"] == 0 < decode["kv_tokens_received"]
        assert not any(completion.cached_tokens for completion in alone)
        assert generate(stack, REQUESTS, "batched") == alone
        assert (cached := generate(stack, REQUESTS)) == alone
        assert [each.cached_tokens for each in cached] == [(len(each.token_ids) - 1) // 32 * 32 for each in REQUESTS]
        wait_until_idle(stack)
    return Model(folder, alone)


def test_it_agrees_with_transformers_alone_batched_and_cached(model):
    ours, theirs = Oracle(model.folder).distances(REQUESTS, model.alone)
    assert ours <= theirs


def test_speculated_with_overlapped_steps_and_odd_chunks(model):
    flags = (POOL, "--speculate=ngram", "--prefill-workers=0", "--max-num-batched-tokens=137")
    with serve(*flags, model=model.folder, env=stressed() | hooked("garbage", "untimed")) as stack:
        assert generate(stack, REQUESTS, at_once=2) == model.alone
        decode = stack.service("decode")
    assert 0 < decode["draft_tokens_accepted"] < decode["draft_tokens"]


@pytest.mark.full
@pytest.mark.parametrize(
    "flags", [("--prefill-tp=3", "--decode-tp=2", "--decode-pp=2"), ("--prefill-pp=3", "--decode-tp=3")]
)
def test_sharded(model, flags):
    with serve(POOL, *flags, model=model.folder) as stack:
        assert generate(stack, REQUESTS) == model.alone
        assert stack.service("decode")["prompt_tokens_computed"] == 0


@pytest.mark.full
def test_preempted(model, tmp_path):
    """The pool has the states for two sequences to run, and the KV for both of their prompts but not much more."""
    folder = edited(model.folder, tmp_path / "longer", max_position_embeddings=4096)
    shard = Shard.whole(read_spec(folder))
    kv_page_bytes, state_bytes = map(Storage().page_bytes, shard.page_shapes)
    prompt_tokens = 2 * state_bytes // kv_page_bytes * 32 - 200
    requests = [request_of(random_tokens(prompt_tokens, at), 700, temperature=1, seed=at) for at in range(4)]
    with serve(POOL, model=folder) as stack:
        right = generate(stack, requests)
    with serve(f"--kv-cache-memory={8 * state_bytes}", model=folder) as stack:
        assert generate(stack, requests) == right
        assert stack.service("decode")["preemptions"]


@pytest.mark.full
def test_after_a_killed_worker(model):
    requests = [request_of(random_tokens(70), 900, **PENALISED)]
    with serve(POOL, "--decode-workers=2", model=model.folder) as stack, ThreadPoolExecutor(1) as thread:
        moved = thread.submit(generate, stack, requests)

        def busy():
            return [
                each
                for each in stack.status()["services"]
                if each["role"] == "decode" and each["tokens_generated"] > 40
            ]

        os.kill(wait_for(busy)[0]["pid"], signal.SIGKILL)
        assert moved.result() == generate(stack, requests, "undisturbed")
        assert stack.service("gateway")["failovers"] == 1


def test_a_next_turn_and_a_shared_system_prompt_are_cached_after_a_restart_too(tmp_path):
    folder = servable_model("qwen3.5", tmp_path / "model", {"vocab_size": 288, "max_position_embeddings": 4096})
    save_byte_tokenizer(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    system, flags = {"role": "system", "content": STORY}, (POOL, f"--kv-dir={tmp_path / 'kv'}")

    def ask(stack, messages):
        """Adds the answer to the messages. Returns the prompt's tokens that were cached, and all of the turn's."""
        body = {"messages": messages, "max_tokens": 12, "ignore_eos": True, "temperature": 0}
        status, text = fetch(f"{stack.url}/v1/chat/completions", body)
        assert status == 200, text
        answer = json.loads(text)
        messages.append({"role": "assistant", "content": answer["choices"][0]["message"]["content"]})
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"], answer["usage"]["total_tokens"]

    def go_on(stack, earlier_tokens):
        chat.append({"role": "user", "content": "And then? " * 9})
        cached, tokens = ask(stack, chat)
        assert cached >= 0.9 * earlier_tokens
        return tokens

    def cached_for_a_new_chat(stack, question):
        return ask(stack, [system, {"role": "user", "content": question * 20}])[0]

    chat = [system, {"role": "user", "content": "Who kept bees? " * 9}]
    with serve(*flags, model=folder) as stack:
        tokens = go_on(stack, ask(stack, chat)[1])
        system_tokens = json.loads(fetch(f"{stack.url}/tokenize", {"prompt": STORY})[1])["count"]
        cached_for_a_new_chat(stack, "Why? ")
        assert cached_for_a_new_chat(stack, "How? ") >= 0.9 * system_tokens
        wait_until_idle(stack)
    with serve(*flags, model=folder) as stack:
        go_on(stack, tokens)
        assert cached_for_a_new_chat(stack, "Is it so? ") >= 0.9 * system_tokens
