"""generation_config.json as the defaults of a request."""

import math

import grpc
import pytest

from support.scripted import APIS, HI, scripted_rig

CONFIG = {
    "do_sample": False,
    "temperature": 0.6,
    "top_p": 0.9,
    "max_new_tokens": 20,
    "max_length": 4,
    "stop_strings": "END",
    "suppress_tokens": [700, 701, 10**6],
    "begin_suppress_tokens": [702],
    "bad_words_ids": [[703], [704, 705], [2]],
    "sequence_bias": [[[706, 707], 2.5]],
    "min_length": 5,
    "no_repeat_ngram_size": 3,
    "num_beams": 4,
    "typical_p": 0.5,
    "eta_cutoff": 0.0,
}


@pytest.fixture(scope="module")
def rig(model_folder, tmp_path_factory):
    with scripted_rig(model_folder, tmp_path_factory.mktemp("defaults"), CONFIG) as rig:
        yield rig


def completed(rig, **fields):
    """The text, and the sampling that the worker was sent."""
    answer = rig.post("/v1/completions", {"prompt": [5, 6], **fields})[1]
    return answer["choices"][0]["text"], rig.worker.submitted[-1].sampling


@pytest.mark.parametrize("api", APIS)
def test_they_are_every_apis_defaults(rig, api):
    rig.say("Hm</think>One END two")
    assert rig.ask(api) == ("Hm", "One ", [], "stop")
    rig.say("</think>a" + " a" * 50)
    assert rig.ask(api) == ("", "a" + " a" * 18, [], "length")
    sampling = rig.worker.submitted[-1].sampling
    assert sampling.temperature == 0 and dict(sampling.logit_bias) == dict.fromkeys([700, 701, 703], -math.inf)


def test_the_rules_that_depend_on_earlier_tokens_reach_the_worker(rig):
    rig.say(" a" * 50)
    text, sampling = completed(rig)
    assert text == " a" * 20
    rules = sampling.token_rules
    assert (rules.min_tokens, rules.begin_suppress_token_ids, rules.no_repeat_ngram_size) == (3, [702], 3)
    assert {tuple(each.token_ids): each.bias for each in rules.sequence_biases} == {
        (706, 707): 2.5,
        (704, 705): -math.inf,
    }
    with pytest.raises(grpc.RpcError, match="token_rules is for the gateway"):
        rig.generate(prompt="a", sampling={"token_rules": {"min_tokens": 1}})


def test_a_requests_own_value_wins(rig):
    rig.say("One END two" + " a" * 50)
    assert completed(rig, stop="two")[0] == "One END "
    own = {"temperature": 1.5, "max_tokens": 40, "logit_bias": {"700": 1}, "stop": [], "bad_words": [], "min_tokens": 0}
    text, sampling = completed(rig, **own)
    assert text.startswith("One END two a")
    assert (sampling.temperature, sampling.top_p, sampling.max_tokens, sampling.token_rules.min_tokens) == (
        1.5,
        0.9,
        40,
        0,
    )
    assert dict(sampling.logit_bias) == {700: 1, 701: -math.inf}
    for route, field in (("/v1/responses", "max_output_tokens"), ("/v1/messages", "max_tokens")):
        assert rig.post(route, {"input": HI, "messages": HI, "stop": [], field: 30})[1]["usage"]["output_tokens"] == 30


def test_the_default_stop_strings_do_not_cut_a_constraint(rig):
    rig.say('"END"')
    assert completed(rig, guided_json={"type": "string"})[0] == '"END"'


def test_what_cannot_be_applied_is_named_at_the_start(rig):
    (line,) = (line for line in rig.gateway.log().splitlines() if "generation_config.json" in line)
    assert '"num_beams, typical_p"' in line
