"""What the files beside tokenizer.json say about tokens, against `transformers` on the same folder."""

import json
import random

import pytest
from llguidance import LLMatcher
from transformers import AutoTokenizer

from splitfire.grammar.tokenizer import grammar_tokenizer
from splitfire.tokenizer.tokenizer import Tokenizer

WORDS = ["the", " the", " ", "  ", "a", "\n", "é", "漢", "<s>", "</s>", "<|one|>", "<|two|>", "<|", "he"]
ONE = {"content": "<|one|>", "lstrip": False, "rstrip": False, "normalized": False, "single_word": False}
OWN = {at: ONE | {"content": token, "special": True} for at, token in enumerate(["<unk>", "<s>", "</s>"])}
CONFIG, MAP, ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
NO_INFILLING = {f"{role}_token": None for role in ("prefix", "middle", "suffix", "eot", "fill")}
LLAMA = {"tokenizer_class": "LlamaTokenizer", "added_tokens_decoder": OWN}
FOLDERS = {
    "named": {CONFIG: {"eos_token": "<|one|>", "pad_token": "<|two|>"}},
    "named, in the vocabulary": {CONFIG: {"pad_token": "he"}},
    "named, with flags": {CONFIG: {"eos_token": ONE | {"__type": "AddedToken", "lstrip": True, "rstrip": True}}},
    "own role": {CONFIG: {"image_token": "<|two|>", "pad_token": "<|one|>"}},
    "additional": {CONFIG: {"additional_special_tokens": ["<|two|>", "<|one|>"]}},
    "extra": {CONFIG: {"extra_special_tokens": ["<|one|>"], "additional_special_tokens": ["<|two|>"]}},
    "extra by role": {CONFIG: {"extra_special_tokens": {"boi_token": "<|two|>"}}},
    "listed": {CONFIG: {"added_tokens_decoder": OWN | {270: ONE | {"special": True, "rstrip": True}}}},
    "listed, in the vocabulary": {CONFIG: {"added_tokens_decoder": {266: ONE | {"content": "he", "special": True}}}},
    "listed, with other flags": {CONFIG: {"added_tokens_decoder": OWN | {2: OWN[2] | {"lstrip": True}}}},
    "map": {MAP: {"eos_token": ONE, "additional_special_tokens": ["<|two|>"]}},
    "map, out of date": {CONFIG: {"added_tokens_decoder": OWN}, MAP: {"eos_token": "<|one|>", "pad_token": "<|two|>"}},
    "added": {ADDED: {"<|two|>": 271, "<|one|>": 270}, CONFIG: {"eos_token": "<|two|>"}},
    "not legacy": {CONFIG: LLAMA | {"legacy": False}},
    "legacy": {CONFIG: LLAMA | {"legacy": True}},
    "legacy unset": {CONFIG: {"tokenizer_class": "LlamaTokenizerFast"}},
    "Code Llama": {CONFIG: LLAMA | {"tokenizer_class": "CodeLlamaTokenizer", "legacy": True} | NO_INFILLING},
    "legacy null": {CONFIG: LLAMA | {"legacy": None}},
    "no prefix space": {CONFIG: LLAMA | {"add_prefix_space": False}},
    "normalised": {CONFIG: LLAMA | {"added_tokens_decoder": OWN | {2: OWN[2] | {"normalized": True}}}},
    "not legacy, no class": {CONFIG: {"legacy": False}},
    "class in the model's config": {"config.json": {"tokenizer_class": "LlamaTokenizer"}},
    **{
        f"not legacy, {kind}": {CONFIG: LLAMA | {"legacy": False}, "config.json": {"model_type": kind}}
        for kind in (
            *("mistral", "mistral3", "ministral3", "mixtral", "granite", "granitemoe", "glm4_moe", "glm4_moe_lite"),
            *("qwen3", "deepseek_v3", "llama4_text", "gpt_oss", "smollm3"),
        )
    },
}


@pytest.fixture
def folder(request, make_sentencepiece):
    files = FOLDERS[request.param]
    folder = make_sentencepiece(**files.get(CONFIG, {}))
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"} | files.get("config.json", {})))
    for name in files.keys() & {MAP, ADDED}:
        (folder / name).write_text(json.dumps(files[name]))
    return folder


@pytest.mark.parametrize("folder", FOLDERS, indirect=True)
def test_tokens_match_transformers(folder):
    ours, theirs = Tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    assert ours.eos_id == theirs.eos_token_id
    assert ours.special_ids == {at for at, token in theirs.added_tokens_decoder.items() if token.special}
    generator = random.Random(0)
    for _ in range(150):
        text, special = "".join(generator.choices(WORDS, k=generator.randrange(7))), generator.random() < 0.5
        token_ids = ours.encode(text, add_special_tokens=special)
        assert token_ids == theirs.encode(text, add_special_tokens=special), text
        assert ours.decode(token_ids) == theirs.decode(token_ids)


def test_llamas_class_names_the_tokens_that_its_config_does_not(make_sentencepiece):
    folder = make_sentencepiece()
    (folder / CONFIG).write_text(json.dumps(LLAMA | {"unk_token": None}))
    assert Tokenizer(folder).named_tokens == AutoTokenizer.from_pretrained(folder).special_tokens_map != {}


@pytest.mark.parametrize("folder", ["additional", "map", "named, in the vocabulary"], indirect=True)
def test_a_grammar_allows_no_special_token_as_text(folder):
    theirs = AutoTokenizer.from_pretrained(folder)
    vocabulary = grammar_tokenizer(Tokenizer(folder), len(theirs), [2])
    biases = LLMatcher(vocabulary, LLMatcher.grammar_from_regex("[ -~]+")).compute_logit_bias()
    allowed = {token_id for token_id, bias in enumerate(biases) if bias}
    assert theirs.convert_tokens_to_ids("▁the") in allowed and allowed.isdisjoint(theirs.all_special_ids)
