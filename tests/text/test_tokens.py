import json
import re
from itertools import filterfalse
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer, GenerationConfig

from splitfire.errors import CheckpointError
from splitfire.tokenizer.detokenizer import Detokenizer
from splitfire.tokenizer.generation_config import read_generation_config
from splitfire.tokenizer.stops import StopMatcher, StopStrings
from splitfire.tokenizer.tokenizer import Tokenizer

seeded = settings(derandomize=True, deadline=None, max_examples=200)
texts = st.lists(st.sampled_from([" the", "  ", "\n", "Việt", "漢字", "👩‍🚀", "é", "<|im_end|>"]) | st.text()).map(
    "".join
)


@pytest.fixture(scope="module")
def ours(model_folder):
    return Tokenizer(model_folder)


@pytest.fixture(scope="module")
def theirs(model_folder):
    return AutoTokenizer.from_pretrained(model_folder)


@pytest.fixture(scope="module", params=[False, True], ids=["strip", "metaspace"])
def sentencepiece(request, make_sentencepiece):
    return Tokenizer(make_sentencepiece(metaspace=request.param))


def stream(tokenizer, token_ids, **options):
    detokenizer = Detokenizer(tokenizer, **options)
    return [*map(detokenizer.push, token_ids), detokenizer.flush()]


@pytest.mark.parametrize("text", ["Hello, world", " 12345 lead", "Xin chào 漢字 👩‍🚀", "<|im_start|>a\n\n b<|im_end|>"])
def test_encoding_matches_transformers(ours, theirs, text):
    assert ours.encode(text) == theirs.encode(text)
    assert ours.decode(ours.encode(text)) == text


@seeded
@given(st.lists(st.integers(0, 300) | st.integers(0, 49151)), st.booleans())
def test_any_tokens_stream_to_the_text_that_transformers_decodes(ours, theirs, token_ids, skip):
    assert "".join(stream(ours, token_ids, skip_special_tokens=skip)) == theirs.decode(token_ids, skip)


def test_every_token_has_the_bytes_that_transformers_decodes(ours, theirs):
    expected = theirs.backend_tokenizer.decode_batch([[token_id] for token_id in range(len(theirs))], False)
    assert [ours.pieces[token_id].decode(errors="replace") for token_id in range(len(theirs))] == expected


def test_a_character_is_sent_whole_as_soon_as_it_is_complete(ours):
    token_ids = ours.encode("🦩")
    assert len(token_ids) > 1
    assert stream(ours, token_ids) == [""] * (len(token_ids) - 1) + ["🦩", ""]
    assert "".join(stream(ours, token_ids[:-1])) == "\ufffd"


@seeded
@given(texts, texts)
def test_a_sentencepiece_completion_continues_its_prompt(sentencepiece, prompt, completion):
    prompt_ids = sentencepiece.encode("the" + prompt, add_special_tokens=False)
    completion_ids = sentencepiece.encode(completion, add_special_tokens=False)
    streamed = "".join(stream(sentencepiece, completion_ids, skip_special_tokens=False))
    assert sentencepiece.decode(prompt_ids) + streamed == sentencepiece.decode(prompt_ids + completion_ids)


def test_the_space_after_a_prompt_is_kept(sentencepiece):
    assert stream(sentencepiece, sentencepiece.encode("the")) == ["", " the", ""]


def test_ids_beyond_the_vocabulary_have_no_text(ours):
    assert "".join(stream(ours, [*ours.encode("a"), 49152, 2**31 - 1, *ours.encode("b")])) == "ab"


@pytest.mark.parametrize("in_file", [False, True])
@pytest.mark.parametrize("in_config", [None, False, True])
def test_the_start_token_is_added_at_most_once(make_sentencepiece, in_file, in_config):
    tokenizer = Tokenizer(make_sentencepiece(adds_bos=in_file, add_bos_token=in_config))
    bare = tokenizer.encode("the", add_special_tokens=False)
    assert len(bare) == 1
    assert tokenizer.encode("the") == [1] * (in_file if in_config is None else in_config) + bare


def test_truncation_saved_in_the_file_is_ignored(sentencepiece):
    assert len(sentencepiece.encode("the " * 5000)) > 5000


def test_a_long_text_is_given_up_on_only_if_it_is_over_the_limit(ours):
    sparse = (" " * 64 + "a") * 200
    assert len(sparse) > 8 * (len(ours.encode(sparse)) + 256)
    assert not ours.is_far_over(sparse * 10, len(ours.encode(sparse * 10)))
    assert ours.is_far_over("word " * 1_000_000, 100)


@pytest.mark.parametrize(("content", "cause"), [(None, "missing"), ('{"model": ', "damaged")])
def test_a_bad_tokeniser_file_is_named(tmp_path, content, cause):
    if content:
        (tmp_path / "tokenizer.json").write_text(content)
    with pytest.raises(CheckpointError, match=f"tokenizer.json is {cause}"):
        Tokenizer(tmp_path)


@settings(seeded, max_examples=600)
@given(st.lists(st.text("abc", max_size=4)), st.lists(st.text("abc", min_size=1, max_size=5), min_size=1, max_size=3))
def test_stop_strings_cut_the_text_wherever_its_pieces_fall(pieces, stops):
    matcher, seen, sent = StopMatcher(StopStrings(stops)), "", ""
    for piece in pieces:
        sent += matcher.push(piece)
        for letter in piece:
            seen += letter
            if ended := [stop for stop in stops if seen.endswith(stop)]:
                assert matcher.stopped
                assert sent == seen.removesuffix(max(ended, key=len))
                return
        assert not matcher.stopped
        doubtful = max(size for stop in stops for size in range(len(stop)) if seen.endswith(stop[:size]))
        assert sent == seen[: len(seen) - doubtful]
    assert sent + matcher.flush() == seen


def test_completions_that_share_stop_strings_agree_with_a_naive_search():
    """An upper-case piece stands for a special token that is matched but not sent."""
    random = Random(0)

    def word(least, most):
        return "".join(random.choices("ab", k=random.randint(least, most)))

    for _ in range(300):
        stops = [word(4, 10) for _ in range(random.randint(1, 12))]
        shared = StopStrings(stops)
        for _ in range(4):
            pieces = [word(1, 3).upper() if random.random() < 0.2 else word(0, 4) for _ in range(12)]
            text, matcher, sent = "".join(pieces), StopMatcher(shared), ""
            found = [(at + len(stop), at, stop) for stop in stops if (at := text.lower().find(stop)) >= 0]
            _, cut, stop = min(found, default=(0, len(text), ""))
            for piece in pieces:
                if not matcher.stopped:
                    sent += matcher.push(matcher.placeholder(piece.lower()) if piece.isupper() else piece)
            assert (sent + matcher.flush(), matcher.stopped) == ("".join(filter(str.islower, text[:cut])), stop)


def test_end_tokens_come_from_every_file(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": 5, "text_config": {"eos_token_id": [6]}}))
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 8], "top_p": 0.9, "top_k": None}))
    config = read_generation_config(tmp_path, 9)
    assert config.end_token_ids == {5, 6, 7, 8, 9}
    assert config.sampling == {"top_p": 0.9}


@pytest.mark.parametrize(
    "name",
    ["eos_token_id", "temperature", "do_sample", "max_new_tokens", "suppress_tokens", "bad_words_ids", "sequence_bias"],
)
def test_a_wrong_type_in_the_generation_config_is_named(tmp_path, name):
    (tmp_path / "generation_config.json").write_text(json.dumps({name: "x"}))
    with pytest.raises(CheckpointError, match=f"generation_config.json: {name}"):
        read_generation_config(tmp_path, None)


# These choose how transformers computes or returns an answer, or tune a mode that another field turns on.
WITHOUT_EFFECT = re.compile(
    r"_.*|transformers_version|(pad|bos|decoder_start)_token_id|output_.*|return_dict_in_generate|.*cache.*|.*compile.*|"
    r".*assistant.*|.*lookbehind|use_mtp|speculation_type|prompt_lookup_num_tokens|max_matching_ngram_size|low_memory|"
    r"continuous_batching_config|prefill_chunk_size|renormalize_logits|remove_invalid_values|"
    r"early_stopping|length_penalty|diversity_penalty|num_beam_groups"
)


def test_no_field_of_transformers_generation_config_is_dropped_in_silence(tmp_path):
    values = {"do_sample": False, "stop_strings": "a", "bad_words_ids": [[2]], "sequence_bias": [[[2], 1.0]]}
    default = read_generation_config(tmp_path, None)
    for name in filterfalse(WITHOUT_EFFECT.fullmatch, vars(GenerationConfig())):
        value = values.get(name, [2] if name.endswith("suppress_tokens") else 2)
        (tmp_path / "generation_config.json").write_text(json.dumps({name: value}))
        assert read_generation_config(tmp_path, None) != default, name


def test_a_file_of_transformers_old_defaults_asks_for_nothing_but_greedy_sampling(tmp_path):
    (tmp_path / "generation_config.json").write_text(json.dumps(GenerationConfig._get_default_generation_params()))
    config = read_generation_config(tmp_path, None)
    assert (config.sampling["temperature"], config.max_new_tokens, config.unsupported) == (0, None, ["max_length"])
