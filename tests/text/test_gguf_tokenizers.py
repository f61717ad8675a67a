"""The tokeniser, the template and the stop tokens inside a GGUF are the original's."""

import json
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import tiktoken
import tokenizers
import transformers

from splitfire.chat.template import load_chat_template
from splitfire.loading.gguf.pre_tokenizers import PRE_TOKENIZERS
from splitfire.loading.source import resolve_model
from splitfire.tokenizer.generation_config import read_generation_config
from splitfire.tokenizer.tiktoken_vocabulary import _WORD as KIMI_PATTERN
from splitfire.tokenizer.tokenizer import Tokenizer
from splitfire.tokenizer.vocabulary_digest import vocabulary_digest
from support.gguf_files import tiny_llama, write_gguf

TEXTS = [
    "", " ", "Hello world", " two  spaces,   three\n\n\tand a tab \n",
    "I'm sure they'LL pay $12345.678 (or 3\u00b2)!\r\n",
    "camelCase HTTPServer a/b/\n/c", "re\u0301sume\u0301 na\u00efve",
    "\u0939\u093f\u0928\u094d\u0926\u0940 \u4f60\u597dabc \U0001f999",
    " " * 37 + "x", "<s>a</s> b<|im_start|>user\n<|endoftext|>",
]  # fmt: skip
SPACE = "\u2581"
CORPUS = [*TEXTS[:-1] * 20, *Path(__file__).read_text().splitlines()]


def as_gguf(path, original, **keys):
    """The small files of a GGUF with the tokens of a `tokenizers.Tokenizer`, padded as the converter pads them."""
    added, size = original.get_added_tokens_decoder(), original.get_vocab_size()
    tokens = [original.id_to_token(at) for at in range(size)] + [f"[PAD{size}]"]
    types = [4 - added[at].special if at in added else 6 if tokens[at].startswith("<0x") else 1 for at in range(size)]
    merges = [" ".join(pair) for pair in json.loads(original.to_str())["model"]["merges"]]
    own = {"tokens": tokens, "token_type": [*types, 5], "merges": merges, "eos_token_id": None} | keys
    metadata, tensors = tiny_llama(width=4, vocab_size=len(tokens))
    metadata |= {key if "." in key else f"tokenizer.ggml.{key}": value for key, value in own.items()}
    return resolve_model(str(write_gguf(path / "model.gguf", metadata, tensors)), weights=False)


def trained(pre_tokenizer, alphabet=(), special=()):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=1200, initial_alphabet=list(alphabet), special_tokens=list(special), show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], [tuple(pair) for pair in model["merges"]]


@pytest.fixture(scope="module")
def unsplit():
    """A vocabulary whose merges cross every boundary, so that any other splitting gives other tokens."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    return trained(byte_level(add_prefix_space=False, use_regex=False), byte_level.alphabet(), ["<|endoftext|>"])


def test_a_real_tokeniser_and_its_template(model_folder, tmp_path):
    original, chat = Tokenizer(model_folder), [{"role": "user", "content": "Hi"}]
    template = load_chat_template(model_folder, original.named_tokens, None)
    backend = tokenizers.Tokenizer.from_file(str(model_folder / "tokenizer.json"))
    keys = {"tokenizer.chat_template": template.source, "general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    folder = as_gguf(tmp_path, backend, pre="smollm", eos_token_id=original.eos_id, **keys)
    ours = Tokenizer(folder)
    for text in [*TEXTS, "\n".join(CORPUS)]:
        assert ours.encode(text) == original.encode(text)
        assert ours.decode(ours.encode(text)) == original.decode(original.encode(text))
    assert (ours.special_ids, ours.eos_id) == (original.special_ids, original.eos_id)
    assert vocabulary_digest(ours.files) == vocabulary_digest(original.files)  # so either can draft for the other
    assert load_chat_template(folder, ours.named_tokens, None).render(chat) == template.render(chat)
    generation = read_generation_config(folder, ours.eos_id)
    assert generation.end_token_ids == {original.added_ids[each] for each in ("<|im_end|>", "<|endoftext|>")}
    assert generation.sampling == {"temperature": 0.6, "top_k": 20}


@pytest.mark.parametrize(
    ("pre", "name"), [("qwen2", "Qwen2Tokenizer"), ("qwen35", "Qwen3_5Tokenizer"), ("gpt-2", "GPT2Tokenizer")]
)
def test_byte_level_splitting_is_that_of_transformers(unsplit, pre, name, tmp_path):
    original = getattr(transformers, name)(vocab=unsplit[0], merges=unsplit[1])
    ours = Tokenizer(as_gguf(tmp_path, original.backend_tokenizer, pre=pre))
    assert [ours.encode(text) for text in TEXTS] == [original.encode(text) for text in TEXTS]


def test_granite_splits_as_gpt_2_whatever_the_converter_calls_it(unsplit, tmp_path):
    original = transformers.GPT2Tokenizer(vocab=unsplit[0], merges=unsplit[1])
    keys = {
        key.replace("llama", "granitemoe"): value for key, value in tiny_llama(width=4)[0].items() if "llama" in key
    }
    keys |= {f"granitemoe.{key}": 1 for key in ("expert_count", "expert_used_count", "logit_scale")}
    granite, other = (
        Tokenizer(as_gguf(tmp_path, original.backend_tokenizer, pre="refact", **keys, **{"general.architecture": each}))
        for each in ("granitemoe", "llama")
    )
    expected = [original.encode(text) for text in TEXTS]
    assert [granite.encode(text) for text in TEXTS] == expected != [other.encode(text) for text in TEXTS]


@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_every_pattern_compiles_and_loses_no_text(unsplit, pre, tmp_path):
    ours = Tokenizer(as_gguf(tmp_path, tokenizers.Tokenizer(tokenizers.models.BPE(*unsplit)), pre=pre))
    text = unicodedata.normalize("NFC", "".join(TEXTS))
    assert ours.decode(ours.encode(text)) == text


def test_llama_3_splits_as_transformers_converts_it_and_adds_its_first_token(unsplit, tmp_path):
    from transformers.convert_slow_tokenizer import TikTokenConverter

    steps, original = (
        tokenizers.pre_tokenizers,
        tokenizers.Tokenizer(tokenizers.models.BPE(*unsplit, ignore_merges=True)),
    )
    split = steps.Split(tokenizers.Regex(TikTokenConverter().pattern), "isolated")
    original.pre_tokenizer = steps.Sequence([split, steps.ByteLevel(add_prefix_space=False, use_regex=False)])
    original.add_special_tokens(["<|endoftext|>"])
    for stated, first in [(None, [0]), (False, [])]:
        ours = Tokenizer(as_gguf(tmp_path, original, pre="llama-bpe", bos_token_id=0, add_bos_token=stated))
        assert [ours.encode(text) for text in TEXTS] == [first + original.encode(text).ids for text in TEXTS]


@pytest.mark.parametrize("pre", ["tekken", "pixtral"])
def test_tekken_splits_as_transformers_corrects_it(unsplit, pre, tmp_path):
    from transformers.integrations.gguf import gguf_tokenizer_mapping

    steps, original = (
        tokenizers.pre_tokenizers,
        tokenizers.Tokenizer(tokenizers.models.BPE(*unsplit, ignore_merges=True)),
    )
    split = steps.Split(tokenizers.Regex(gguf_tokenizer_mapping.GGUF_PRE_TOKENIZER_SPLITS["tekken"]), "isolated")
    original.pre_tokenizer = steps.Sequence([split, steps.ByteLevel(add_prefix_space=False, use_regex=False)])
    original.add_special_tokens(["<|endoftext|>"])
    ours = Tokenizer(as_gguf(tmp_path, original, pre=pre, bos_token_id=0))
    assert [ours.encode(text) for text in TEXTS] == [[0, *original.encode(text).ids] for text in TEXTS]


@pytest.mark.parametrize("pre", ["kimi-k2", "gpt-4o"])
def test_splitting_by_case_is_that_of_tiktoken(unsplit, pre, tmp_path, monkeypatch):
    from tiktoken_ext import openai_public

    monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda *_, **__: {})  # only its pattern is wanted
    pattern = KIMI_PATTERN if pre == "kimi-k2" else openai_public.o200k_base()["pat_str"]
    ours = Tokenizer(as_gguf(tmp_path, tokenizers.Tokenizer(tokenizers.models.BPE(*unsplit)), pre=pre))
    ranks = {ours.pieces[at]: at for at in range(1, len(unsplit[0]))}
    original = tiktoken.Encoding(pre, pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    assert [ours.encode(text) for text in TEXTS[:-1]] == [original.encode(text) for text in TEXTS[:-1]]


def of_architecture(name):
    """The least metadata of another architecture."""
    keys = {key.replace("llama", name): value for key, value in tiny_llama(width=4)[0].items() if "llama." in key}
    return keys | {"general.architecture": name}


@pytest.mark.parametrize("model", ["llama", "gemma4", "gpt2"])
def test_gemma_is_that_of_transformers_in_each_form_that_the_converter_writes(model, tmp_path):
    from transformers.tokenization_utils_base import generate_merges

    special, runs = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<end_of_turn>"], [SPACE * n for n in range(2, 32)]
    plain = [*runs, "\n", "\n\n", "</s>"]
    first = [*special, *plain, *(f"<0x{byte:02X}>" for byte in range(256))]
    vocab, _ = trained(tokenizers.pre_tokenizers.Metaspace(), special=first)
    scores = {token: 0.0 if token in first else -float(at) for token, at in vocab.items()}
    original = transformers.GemmaTokenizer(vocab=vocab, merges=generate_merges(vocab, scores))
    original.add_tokens(
        [tokenizers.AddedToken(each, normalized=False, special=each in special) for each in special + plain]
    )
    keys = {
        "model": model,
        "pre": "gemma4" if model == "gpt2" else "default",
        "tokens": [
            *(token.replace(SPACE, " ") if token in runs else token for token in sorted(vocab, key=vocab.get)),
            "[PAD]",
        ],
        "scores": [
            *(-1000.0 if token in special + plain else scores[token] for token in sorted(vocab, key=vocab.get)),
            0.0,
        ],
        "add_space_prefix": False if model == "llama" else None,
        "bos_token_id": 2,
        "eos_token_id": 1,
        "unknown_token_id": 3,
    }
    folder = as_gguf(tmp_path, original.backend_tokenizer, **keys, **of_architecture("gemma3"))
    ours = Tokenizer(folder)
    for text in [*TEXTS, "\n".join(CORPUS), "a\n\n\n  b<end_of_turn> \u00fe"]:
        token_ids = original.encode(text, add_special_tokens=False)
        assert ours.encode(text) == [2, *token_ids]
        assert ours.decode(token_ids) == text
    assert read_generation_config(folder, ours.eos_id).end_token_ids == {1, 5}  # and not the HTML tag </s>


def test_gpt_oss_goes_on_after_the_end_of_a_channel(unsplit, tmp_path):
    original = tokenizers.Tokenizer(tokenizers.models.BPE(*unsplit))
    original.add_special_tokens(["<|endoftext|>", "<|return|>", "<|end|>", "<|call|>"])
    sizes = ("expert_count", "expert_used_count", "expert_feed_forward_length", "attention.sliding_window")
    keys = of_architecture("gpt-oss") | {f"gpt-oss.{key}": 1 for key in sizes}
    ends = read_generation_config(
        as_gguf(tmp_path, original, pre="gpt-4o", eot_token_id=original.token_to_id("<|end|>"), **keys), None
    ).end_token_ids
    assert set(map(original.id_to_token, ends)) == {"<|endoftext|>", "<|return|>", "<|call|>"}


@pytest.mark.parametrize("scored", [True, False])
@pytest.mark.parametrize("add_prefix_space", [True, False])
def test_sentencepiece_is_that_of_transformers(scored, add_prefix_space, tmp_path):
    special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocab, merges = trained(tokenizers.pre_tokenizers.Metaspace(split=False), special=special)
    original = transformers.LlamaTokenizer(vocab=vocab, merges=merges, add_prefix_space=add_prefix_space)
    scores = (-np.arange(len(vocab) + 1.0) if scored else np.full(len(vocab) + 1, -1000.0)).tolist()
    keys = {"model": "llama", "merges": None, "scores": scores, "add_space_prefix": add_prefix_space}
    ours = Tokenizer(as_gguf(tmp_path, original.backend_tokenizer, **keys))
    for text in [*TEXTS, "\u00fe is not in the vocabulary"]:
        token_ids = original.encode(text, add_special_tokens=False)
        assert ours.encode(text) == [1, *token_ids]
        assert ours.decode(token_ids) == original.decode(token_ids)
    assert ours.named_tokens == {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
