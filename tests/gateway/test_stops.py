"""What a stop string cuts and what it leaves whole, over every API, and what looking for one costs."""

import asyncio
import sys

import pytest

from splitfire.services.gateway.params import RequestParams, Text
from splitfire.v1.sampling_pb2 import Sampling
from support.fake_worker import END_TOKEN, FakeWorker
from support.scripted import APIS, HI, gateway_in_process

each_api = pytest.mark.parametrize("api", APIS)
ARGUMENTS = {"a": "x, y", "b": 2}
JSON = '{"a": "x, y", "b": 2}'
THOUGHT = "Well,\nyes"
CALL = f"[TOOL_CALLS]f[ARGS]{JSON}"
STOPS = [",", "\n", "[ARGS]"]


@each_api
def test_a_stop_string_does_not_cut_a_schemas_json(rig, api):
    rig.say(f"{THOUGHT}</think>{JSON}")
    assert rig.ask(api, STOPS, schema={"type": "object"}) == (THOUGHT, JSON, [], "stop")


@each_api
@pytest.mark.parametrize(("choice", "strict"), [("required", False), ("auto", True), ("auto", False)])
def test_a_stop_string_does_not_cut_a_call(rig, api, choice, strict):
    rig.say(f"{THOUGHT}</think>\n\n{CALL}{CALL}")
    assert rig.ask(api, STOPS, tool_choice=choice, strict=strict) == (THOUGHT, "", [ARGUMENTS] * 2, "tool_calls")


@each_api
def test_a_stop_string_cuts_the_text_after_the_reasoning(rig, api):
    rig.say(f"{THOUGHT}</think>\n\nOne\nTwo{CALL}")
    assert rig.ask(api, STOPS, tool_choice="auto", strict=True) == (THOUGHT, "One", [], "stop")


@pytest.mark.parametrize(
    "constraint", [{"guided_regex": ".*"}, {"guided_choice": [JSON]}, {"response_format": {"type": "json_object"}}]
)
def test_neither_strings_nor_tokens_stop_a_constrained_completion(rig, constraint):
    rig.say(JSON)
    body = {"prompt": "a", "max_tokens": 50, "stop": STOPS, "stop_token_ids": rig.worker.script[2:4]}
    assert rig.post("/v1/completions", body | constraint)[1]["choices"][0]["text"] == JSON


@each_api
def test_a_special_token_stops(rig, api):
    rig.say("Hm</think>One\n<|im_start|>user\nTwo")
    assert rig.ask(api, ["<|im_start|>"]) == ("Hm", "One\n", [], "stop")
    assert rig.ask(api, ["\n<|im_start|>user"]) == ("Hm", "One", [], "stop")


@pytest.mark.parametrize(
    ("said", "stop", "answer"),
    [
        ("a</think>b<|im_start|>c", "<|im_start|>user", ("a", "bc", [])),
        ("a</think>b<|im_start|>c", "|", ("a", "bc", [])),
        ("a</think>b<|im_start|>c", "bc", ("a", "", [])),
        ("a<|im_start|>user</think>b", "<|im_start|>user", ("auser", "b", [])),
        ("a<|im_start|>user</think>b", "<|im_start|>", ("a", "", [])),
        ("a</think>b", "</think>", ("a", "", [])),
        (f"a</think>b{CALL}", "[TOOL_CALLS]", ("a", "b", [])),
        (f"a</think>{CALL}<|im_start|>user b", "<|im_start|>user", ("a", "", [ARGUMENTS])),
        (f"a</think>{CALL.replace('x', 'x<|im_start|>')}", "<|im_start|>user", ("a", "", [ARGUMENTS])),
    ],
)
def test_where_special_tokens_count(rig, said, stop, answer):
    rig.say(said)
    assert rig.ask("grpc", [stop], tool_choice="auto")[:3] == answer


@pytest.mark.parametrize("skips", [True, False])
@pytest.mark.parametrize("stop", ["<|im_start|>", "<|im_start|>user", "<|im_end|>"])
def test_a_special_token_stops_a_completion_and_is_named(rig, stop, skips):
    rig.say(f"One{stop} two")
    sampling = {"stop": [stop], "ignore_eos": True, "max_tokens": len(rig.worker.script)}
    pieces = rig.generate(prompt="a", sampling=sampling, skip_special_tokens=skips)
    assert ("".join(piece.text for piece in pieces), pieces[-1].stop_string) == ("One", stop)


def test_white_space_stops_at_once_though_the_parser_holds_it(rig):
    rig.say("Hm</think>One" + "\n" * 400)
    assert rig.post("/v1/chat/completions", {"messages": HI, "stop": "\n"})[1]["usage"]["completion_tokens"] <= 5


def test_the_work_for_a_token_does_not_depend_on_the_held_text(encode):
    """Counts the event loop's calls, with one stop string that holds all of the text and 63 near misses."""

    async def calls_for(gateway, stops):
        calls = 0

        def count(*_):
            nonlocal calls
            calls += 1

        sys.setprofile(count)
        try:
            async with gateway.generate(RequestParams("id", None, [Text("a")], Sampling(stop=stops))) as generation:
                text = "".join([delta.text async for deltas in generation for delta in deltas])
        finally:
            sys.setprofile(None)
        assert text == " a" * 100
        return calls

    async def scenario():
        async with gateway_in_process(worker) as gateway:
            few = await calls_for(gateway, [" ab"])
            many = await calls_for(gateway, [" a" * 511 + "!", *(f" a{at}".ljust(1024, "!") for at in range(63))])
        assert many - few < 100 * 1000

    with FakeWorker() as worker:
        worker.script = [*encode(" a") * 100, END_TOKEN]
        asyncio.run(scenario())
