"""Grammars over each format of tokeniser."""

import base64

import numpy as np
import pytest
from llguidance import LLMatcher

from splitfire.grammar.constraints import Constraint
from splitfire.grammar.tokenizer import grammar_tokenizer
from splitfire.tokenizer.tokenizer import Tokenizer

VOCAB_SIZE = 600  # more than either has


@pytest.fixture(params=["sentencepiece", "tiktoken"])
def tokenizer(request, make_sentencepiece, tmp_path):
    if request.param == "sentencepiece":
        return Tokenizer(make_sentencepiece())
    tokens = [*(bytes([byte]) for byte in range(256)), b"he", b" t", b" the"]
    lines = [b"%b %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens)]
    (tmp_path / "tiktoken.model").write_bytes(b"".join(lines))
    return Tokenizer(tmp_path)


def matcher_of(tokenizer, constraint):
    ends = sorted(tokenizer.special_ids)[-2:]
    return LLMatcher(grammar_tokenizer(tokenizer, VOCAB_SIZE, ends), constraint.grammar), ends


def allowed(matcher):
    return np.flatnonzero(np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")).tolist()


@pytest.mark.parametrize("text", ["he the 漢é", "<s></s>", "<|reserved_token_260|>", "\x00\x7f\\/"])
def test_a_forced_text_is_spelled_exactly_with_no_special_token(tokenizer, text):
    (matcher, ends), token_ids = matcher_of(tokenizer, Constraint.choice([text], "")), []
    while (options := allowed(matcher)) != ends:
        token_ids.append(options[0])
        assert matcher.consume_token(options[0]), matcher.get_error()
    assert b"".join(tokenizer.pieces[token_id] for token_id in token_ids) == text.encode()
    assert tokenizer.special_ids.isdisjoint(token_ids)
    assert (b" the" in map(tokenizer.pieces.__getitem__, token_ids)) == (" the" in text)


def test_any_text_allows_no_token_without_text_but_the_ends(tokenizer):
    matcher, ends = matcher_of(tokenizer, Constraint.regex(r"[\s\S]*", ""))
    assert [each for each in allowed(matcher) if each in tokenizer.special_ids or not tokenizer.pieces[each]] == ends


@pytest.mark.parametrize(("space", "fits"), [(" ", True), ("", True), ("  ", False), ("\n", False)])
def test_whitespace_in_json_is_bounded(tokenizer, space, fits):
    matcher, _ = matcher_of(tokenizer, Constraint.json_object(""))
    bytes_ids = {tokenizer.pieces[token_id]: token_id for token_id in range(259)}
    token_ids = [bytes_ids[character.encode()] for character in f'{{"a":{space}1}}']
    assert (matcher.validate_tokens(token_ids) == len(token_ids)) == fits
