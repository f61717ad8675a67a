"""A quantised GGUF in two parts, through the whole stack, with a GGUF as its draft model."""

import json

from gguf import GGMLQuantizationType as Type

from support.completions import generate, request_of
from support.gguf_files import quantised, tiny_llama, write_gguf
from support.native import native
from support.shards import logits_in_chunks, open_whole
from support.stack import fetch, serve

PROMPT = list(range(1, 120))


def test_a_split_gguf_serves_with_its_own_template_and_a_draft(tmp_path):
    metadata, tensors = tiny_llama(width=256)
    stored, meant = quantised(tensors, lambda name: Type.Q6_K if "attn_v" in name else Type.Q4_K)
    write_gguf(tmp_path / "model.gguf", metadata, stored, split_max_tensors=6)
    path, draft = tmp_path / "model-00002-of-00002.gguf", write_gguf(tmp_path / "draft.gguf", metadata, meant)
    with serve(f"--speculate={draft}", model=path) as stack:
        [completion] = generate(stack, [request_of(PROMPT, 30, temperature=0)])
        chat = json.loads(fetch(f"{stack.url}/tokenize", {"messages": [{"role": "user", "content": "ab"}]})[1])
        prefill, decode = map(stack.service, ("prefill", "decode"))
    logits = logits_in_chunks(open_whole(path, native()), PROMPT + list(completion.token_ids), [200])
    assert list(completion.token_ids) == logits[len(PROMPT) - 1 : -1].argmax(1).tolist()
    assert chat["tokens"] == [metadata["tokenizer.ggml.tokens"].index(each) for each in ("[", "ab", "]", "<|end|>")]
    assert decode["kv_tokens_received"] >= len(PROMPT)
    assert decode["weight_bytes"] - prefill["weight_bytes"] >= sum(each.nbytes for each in meant.values())
