"""Tokenisers as each family publishes them."""

import inspect
import json

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, GemmaTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

from splitfire.chat.template import load_chat_template
from splitfire.loading.source import resolve_model
from splitfire.tokenizer.detokenizer import Detokenizer
from splitfire.tokenizer.spellings import BREAK
from splitfire.tokenizer.tokenizer import Tokenizer

TEXTS = [
    "the theatre, 12345",
    " a lead\n\nXin chào 漢字 👩‍🚀",
    "[INST] the[/INST]a</s>",
    "<think>e\u0301</think><|im_end|>",
]


def save(folder, backend, **config):
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def mistral(folder):
    """Spaces are marked by the pre-tokeniser, and only the text's first word gains one."""
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "a")]
    control = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]
    tokens = [*control, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁thea", *map("".join, merges)]
    vocab = {token: token_id for token_id, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    backend.add_special_tokens(control)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return save(folder, backend, bos_token="<s>", eos_token="</s>", pad_token=None, add_bos_token=True)


def qwen(folder):
    """No start token, and the newest tokens are only in the config."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(TEXTS, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    added = {
        backend.get_vocab_size() + offset: {"content": name, "special": not offset, "normalized": False}
        for offset, name in enumerate(["<|im_end|>", "<think>", "</think>"])
    }
    backend.add_special_tokens(["<|im_end|>"])
    return save(
        folder, backend, bos_token=None, eos_token="<|im_end|>", add_bos_token=False, added_tokens_decoder=added
    )


def gemma(folder):
    """No space is added. Runs of spaces and of line breaks are added tokens, which the merges also lead to."""
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "▁"), ("▁▁", "▁▁")]
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += [*"▁thea\n", "\n\n", *map("".join, merges)]
    theirs = GemmaTokenizer({token: at for at, token in enumerate(tokens)}, merges, add_bos_token=True)
    theirs.add_tokens([tokenizers.AddedToken(run, normalized=False) for run in ("\n", "\n\n", "▁▁", "▁▁▁▁")])
    theirs.save_pretrained(folder)
    return folder


def granite(_):
    return resolve_model("ibm-granite/granite-3.1-1b-a400m-instruct", weights=False)


@pytest.mark.parametrize("family", [mistral, qwen, gemma, granite])
def test_text_and_tokens_match_transformers(family, tmp_path):
    folder = family(tmp_path)
    ours, theirs = Tokenizer(folder), PreTrainedTokenizerFast.from_pretrained(folder)
    assert ours.eos_id == theirs.eos_token_id
    for text in TEXTS:
        token_ids = ours.encode(text)
        assert token_ids == theirs.encode(text)
        assert ours.decode(token_ids) == theirs.decode(token_ids)
        assert "".join(map(Detokenizer(ours).push, token_ids)).lstrip() == theirs.decode(token_ids, True).lstrip()


def test_gemmas_indents_keep_their_tokens_beside_an_escaped_control_token(tmp_path):
    ours, theirs = Tokenizer(gemma(tmp_path)), AutoTokenizer.from_pretrained(tmp_path)
    text = "the\n\n    a  the\n"
    assert ours.encode(f"{text}<{BREAK}eos>") == theirs.encode(text + "<") + theirs.encode("eos>")[1:]
    assert theirs.convert_tokens_to_ids("▁▁▁▁") in theirs.encode(text)


@pytest.mark.parametrize(("model_type", "fixed"), [("mistral3", True), ("mistral", True), ("llama", False)])
def test_mistrals_wrong_split_pattern_is_fixed_as_in_transformers(model_type, fixed, tmp_path):
    """Mistral Small 3 was converted with the converter's default pattern, and not with its own."""
    text = "It's eBay's 12345 NaOH, don't;\n/a हिन्दी"
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    special, alphabet = ["<unk>", "<s>", "</s>", "[INST]"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(initial_alphabet=alphabet, special_tokens=special, show_progress=False)
    backend.train_from_iterator([text, *text.split()], trainer)
    wrong = tokenizers.Regex(inspect.signature(TikTokenConverter).parameters["pattern"].default)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(wrong, "isolated"), backend.pre_tokenizer])
    (save(tmp_path, backend) / "config.json").write_text(json.dumps({"model_type": model_type}))
    as_saved = backend.encode(text).ids
    # transformers applies this only to a vocabulary of over 100,000 tokens.
    PreTrainedTokenizerFast._patch_mistral_regex(backend, str(tmp_path), is_local=True, fix_mistral_regex=True)
    assert Tokenizer(tmp_path).encode(text) == backend.encode(text).ids
    assert (backend.encode(text).ids != as_saved) == fixed


def test_granites_chats_match_transformers():
    folder, messages = granite(None), [{"role": "user", "content": "Xin chào"}]
    ours, theirs = Tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    text = load_chat_template(folder, ours.named_tokens, None).render(messages)
    assert text == theirs.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
