import base64
import json
import subprocess
import sys

import pytest
import tiktoken
from hypothesis import given, settings
from hypothesis import strategies as st
from tiktoken._educational import bpe_train

from splitfire.chat.template import load_chat_template
from splitfire.errors import CheckpointError
from splitfire.tokenizer import tiktoken_vocabulary
from splitfire.tokenizer.detokenizer import Detokenizer
from splitfire.tokenizer.tokenizer import Tokenizer

# The pattern that Kimi was trained with.
PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)
WORDS = [
    " the",
    "camelCase",
    "HTTP's",
    "we'LL",
    "12345",
    "漢字kana",
    "かな漢",
    " Việt",
    "👩‍🚀",
    "!?\n",
    " \n\n",
    "   ",
    "\t",
]
BASE = 400
NAMED = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 3: "<|im_user|>", 17: "<|im_middle|>", 22: "<think>", 255: "[PAD]"}
ADDED = {str(BASE + offset): {"content": name, "special": name != "<think>"} for offset, name in NAMED.items()}
texts = st.lists(st.sampled_from([*WORDS, *NAMED.values(), f"<|reserved_token_{BASE + 9}|>"]) | st.text(max_size=6))
seeded = settings(derandomize=True, deadline=None, max_examples=150)


@pytest.fixture(scope="module")
def ranks():
    """Trained across the pattern's boundaries, so that a wrong pattern gives other tokens."""
    corpus = "".join(first + second for first in WORDS for second in WORDS)
    return bpe_train(corpus, BASE, r"(?s).{1,40}", visualise=None)


def write(folder, ranks, **config):
    lines = [base64.b64encode(token) + b" %d\n" % rank for token, rank in ranks.items()]
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    config = {"added_tokens_decoder": ADDED, "bos_token": "[BOS]", "eos_token": "[EOS]"} | config
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def ours(ranks, tmp_path_factory):
    return Tokenizer(write(tmp_path_factory.mktemp("kimi"), ranks))


@pytest.fixture(scope="module")
def theirs(ranks):
    added = {NAMED.get(offset, f"<|reserved_token_{BASE + offset}|>"): BASE + offset for offset in range(256)}
    return tiktoken.Encoding("oracle", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=added)


@seeded
@given(texts.map("".join))
def test_encoding_matches_tiktoken_and_adds_no_start_token(ours, theirs, text):
    assert ours.encode(text) == theirs.encode(text, allowed_special="all")
    assert ours.decode(ours.encode(text)) == text


@seeded
@given(st.lists(st.integers(0, BASE + 255)))
def test_any_tokens_stream_to_the_text_that_tiktoken_decodes(ours, theirs, token_ids):
    detokenizer = Detokenizer(ours, skip_special_tokens=False)
    assert "".join([*map(detokenizer.push, token_ids), detokenizer.flush()]) == theirs.decode(token_ids)


def test_tokens_are_spelled_as_in_byte_level_bpe(ours):
    text, letters = "a é\n<|im_end|>", "aĠÃ©Ċ<|im_end|>"
    assert "".join(map(ours.spelling, ours.encode(text))) == letters


def test_only_special_tokens_and_unknown_ids_are_silent(ours):
    token_ids = [*ours.encode("[BOS]<think>a<|im_end|>"), BASE + 9, BASE + 256]
    assert "".join(map(Detokenizer(ours).push, token_ids)) == "<think>a"
    assert ours.decode([BASE + 1, BASE + 256]) == "[EOS]"
    assert ours.eos_id == BASE + 1


@seeded
@given(st.lists(st.sampled_from([*WORDS[:-2], "<|im_end|>"]).map(lambda word: word + "x "), min_size=20).map("".join))
def test_cutting_a_long_text_changes_no_token(ours, theirs, text):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiktoken_vocabulary, "_PART_CHARS", 24)
        assert ours.encode(text) == theirs.encode(text, allowed_special="all")


@pytest.mark.parametrize("letter", ["a", " ", "漢"])
def test_one_endless_word_is_encoded(ours, letter):
    text = letter * 1_100_000  # whole, a million spaces overflow the library's stack
    assert ours.decode(ours.encode(text)) == text
    assert ours.is_far_over(text, 100)


def test_a_cut_never_falls_inside_an_added_token(ours):
    for length in range(24_988, 25_002):
        assert ours.encode("漢" * length + "<|im_end|>漢").count(BASE + 2) == 1


def test_a_chat_in_kimis_chat_format_becomes_its_control_tokens(ours, tmp_path):
    (tmp_path / "chat_template.jinja").write_text(
        "{% set seen = namespace(count=0) %}{% for message in messages %}{% if seen.count %}{% break %}{% endif %}"
        "{% set seen.count = 1 %}<|im_user|>{{ message.get('name') or message['role'] }}<|im_middle|>"
        "{{ [message['content'], 1] | tojson(separators=(',', ':')) }}<|im_end|>{% endfor %}"
        "{% if not (thinking is defined and thinking is false) %}<think>{% endif %}"
    )
    text = load_chat_template(tmp_path, ours.named_tokens, None).render([{"role": "user", "content": "é"}] * 2)
    assert text == '<|im_user|>user<|im_middle|>["é",1]<|im_end|><think>'
    assert [token_id - BASE for token_id in ours.encode(text) if token_id >= BASE] == [3, 17, 2, 22]


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"version https://git-lfs", "base64"), (b"YQ== 0\nYg== 0", "ranks"), (b"YQ== 0", "byte"), (b"", "byte")],
)
def test_a_damaged_file_is_named(tmp_path, content, cause):
    (tmp_path / "tiktoken.model").write_bytes(content)
    with pytest.raises(CheckpointError, match=f"tiktoken.model is damaged: .*{cause}"):
        Tokenizer(tmp_path)


@pytest.mark.parametrize("added", [{"5": {"content": "x"}}, {"400": "x"}, ADDED | {"499": {"content": "[BOS]"}}])
def test_added_tokens_that_do_not_suit_the_file_are_refused(tmp_path, ranks, added):
    with pytest.raises(CheckpointError, match=r"tokenizer_config\.json is damaged"):
        Tokenizer(write(tmp_path, ranks, added_tokens_decoder=added))


def test_other_models_do_not_import_the_library():
    code = "import sys, splitfire.tokenizer.tokenizer; sys.exit('tiktoken' in sys.modules)"
    subprocess.run([sys.executable, "-P", "-c", code], check=True)
