"""The flags that set what a request gets when it does not say."""

import json
from unittest import mock

import pytest

from splitfire.errors import CheckpointError
from splitfire.services.gateway.sampling import SamplingRules
from splitfire.tokenizer.generation_config import read_generation_config
from splitfire.v1.sampling_pb2 import Sampling
from support.scripted import HI, scripted_rig

FLAGS = [
    *("--served-model-name", "m", "alias", "--seed", "7", "--no-enable-prefix-caching", "--reasoning-parser", "qwen3"),
    *("--default-chat-template-kwargs.mood", "calm"),
    *("--override-generation-config", '{"temperature": 0.25, "max_new_tokens": 9}'),
]
PLAIN_TEMPLATE = "{{ mood }}{% for message in messages %}{{ message.content }}{% endfor %}"


@pytest.fixture(scope="module")
def rig(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("flags")
    with scripted_rig(model_folder, folder, {"do_sample": False}, PLAIN_TEMPLATE, flags=FLAGS) as rig:
        rig.say("yes")
        yield rig


def job_of(rig, **fields):
    status, answer = rig.post("/v1/chat/completions", {"messages": HI, **fields})[:2]
    assert status == 200, answer
    return rig.worker.submitted[-1]


def test_an_alias_is_answered_under_the_first_name(rig):
    assert rig.post("/v1/chat/completions", {"messages": HI, "model": "alias"})[1]["model"] == "m"
    assert rig.post("/v1/chat/completions", {"messages": HI, "model": "other"})[0] == 404
    assert [model.id for model in rig.openai.models.list()] == ["m", "alias"]


def test_a_request_beats_the_templates_defaults(rig):
    assert rig.tokenizer.decode(job_of(rig).token_ids).startswith("calm")
    assert rig.tokenizer.decode(job_of(rig, chat_template_kwargs={"mood": "sad"}).token_ids).startswith("sad")


def test_overrides_beat_the_checkpoint_and_max_new_tokens_is_a_cap(rig):
    assert job_of(rig).sampling.temperature == 0.25
    assert [job_of(rig, max_tokens=asked).sampling.max_tokens for asked in (None, 3, 50)] == [9, 3, 9]


def test_without_prefix_caching_no_two_requests_share_keys(rig):
    assert job_of(rig).cache_namespace != job_of(rig).cache_namespace


def test_a_named_parser_finds_reasoning_that_the_template_does_not_show(rig):
    rig.say("<think>hm</think>yes")
    message = rig.post("/v1/chat/completions", {"messages": HI})[1]["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("hm", "yes")


def test_a_seed_repeats_the_seeds_of_requests_that_have_none(tmp_path):
    def seeds(seed):
        rules = SamplingRules(read_generation_config(tmp_path, None), None, seed)
        request = mock.Mock(cleared=())
        return [rules.for_choice(request, Sampling(), 0, [1], 1).seed for _ in range(2)]

    assert seeds(7) == seeds(7) != seeds(8)
    assert len({*seeds(7), *seeds(None), *seeds(None)}) == 6


def test_another_source_of_defaults_keeps_the_models_end_tokens(tmp_path):
    (other := tmp_path / "other").mkdir()
    (tmp_path / "generation_config.json").write_text(json.dumps({"top_k": 5, "eos_token_id": 9, "max_new_tokens": 4}))
    (other / "generation_config.json").write_text(json.dumps({"top_p": 0.5, "max_new_tokens": 6}))
    configs = [read_generation_config(tmp_path, None, source) for source in ("auto", "vllm", str(other))]
    assert [(each.sampling, each.max_tokens_cap) for each in configs] == [
        ({"top_k": 5}, None),
        ({}, None),
        ({"top_p": 0.5}, 6),
    ]
    assert {each.end_token_ids for each in configs} == {frozenset({9})}


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ({"top_p": 0.5}, "^generation_config.json: temperature"),
        ({"temperature": 50}, "^--override-generation-config: temperature"),
        ({"max_new_tokens": 1.5}, "^--override-generation-config: max_new_tokens"),
    ],
)
def test_a_bad_default_is_refused_with_its_origin(tmp_path, overrides, said):
    (tmp_path / "generation_config.json").write_text(json.dumps({"temperature": 9}))
    with pytest.raises(CheckpointError, match=said):
        SamplingRules(read_generation_config(tmp_path, None, overrides=overrides), None)
