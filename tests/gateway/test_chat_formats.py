"""Completions as gpt-oss, Gemma 4 and GLM write them, under their published templates, over each API."""

import re
from typing import NamedTuple

import pytest

from support.cluster import FULL
from support.histories import CONTROL_TOKEN, TEMPLATES
from support.scripted import APIS, HI, Answer, scripted_rig

pytestmark = pytest.mark.skipif(not TEMPLATES, reason="the published templates are not beside this checkout")


class Family(NamedTuple):
    thought: str
    call: str  # with its text
    answer: str  # opens it
    ends: tuple[str, str]  # of a call, and of an answer. The checkpoint lists neither as an end token


FAMILIES = {
    "gpt-oss": Family(
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
        '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": "b"}',
        "<|channel|>final<|message|>",
        ("<|call|>", "<|return|>"),
    ),
    "gemma-4": Family(
        "<|channel>thought\nHm.\n<channel|>",
        'Wait.<|tool_call>call:f{a:<|"|>b<|"|>}<tool_call|>',
        "",
        ("<|tool_response>", "<turn|>"),
    ),
    "GLM-4.7": Family(
        "Hm.</think>",
        "Wait.<tool_call>f<arg_key>a</arg_key><arg_value>b</arg_value></tool_call>",
        "",
        ("<|observation|>", "<|user|>"),
    ),
}


@pytest.fixture(scope="module", params=list(FAMILIES)[: None if FULL else 2])
def rig(request, model_folder, tmp_path_factory):
    family = FAMILIES[request.param]
    template = next(source for name, source in TEMPLATES.items() if request.param in name)
    markers = sorted({*re.findall(CONTROL_TOKEN + r"|</?\w+>", "".join(family[:3])), *family.ends})
    with scripted_rig(model_folder, tmp_path_factory.mktemp("model"), None, template, markers) as rig:
        rig.family = family
        yield rig


def say(rig, text, *, calls):
    family = rig.family
    rig.say(family.thought + text, rig.tokenizer.added_ids[family.ends[not calls]])


@pytest.mark.parametrize("api", APIS)
def test_reasoning_text_and_calls_come_apart(rig, api):
    say(rig, rig.family.call, calls=True)
    assert rig.ask(api, tool_choice="auto") == Answer("Hm.", "Wait.", [{"a": "b"}], "tool_calls")
    say(rig, rig.family.answer + "It is. So.", calls=False)
    assert rig.ask(api) == Answer("Hm.", "It is. So.", [], "stop")
    assert rig.ask(api, stop=["."]) == Answer("Hm.", "It is", [], "stop")


def test_a_grammar_names_the_models_own_tokens(rig):
    say(rig, rig.family.answer + "1", calls=False)
    for options in ({"schema": {"const": 1}}, {"tool_choice": "required"}):
        assert rig.ask("messages", **options).text == "1"
        assert "<[491" in rig.worker.submitted[-1].grammar


def test_a_tool_loop_gives_the_same_prompt_in_every_api(rig):
    say(rig, rig.family.call, calls=True)
    function, prompts = {"name": "f", "description": "F.", "parameters": {"type": "object"}}, []

    ask = {"model": "m", "tools": [{"type": "function", "function": function}], "reasoning_effort": "high"}
    message = rig.openai.chat.completions.create(messages=HI, **ask).choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "rain"}
    rig.openai.chat.completions.create(messages=[*HI, message, result], **ask)
    prompts.append(rig.prompt())

    ask = {"model": "m", "tools": [{"type": "function", **function}], "reasoning": {"effort": "high"}}
    items = rig.openai.responses.create(input=HI, **ask).output
    result = {"type": "function_call_output", "call_id": items[-1].call_id, "output": "rain"}
    rig.openai.responses.create(input=[*HI, *items, result], **ask)
    prompts.append(rig.prompt())

    tools = [{"name": "f", "description": "F.", "input_schema": function["parameters"]}]
    ask = {"model": "m", "max_tokens": 200, "tools": tools, "thinking": {"type": "adaptive"}}
    ask["output_config"] = {"effort": "high"}
    blocks = rig.anthropic.messages.create(messages=HI, **ask).content
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": blocks[-1].id, "content": "rain"}]}
    rig.anthropic.messages.create(messages=[*HI, {"role": "assistant", "content": blocks}, result], **ask)

    assert prompts == [rig.prompt()] * 2
    assert all(text in prompts[0] for text in ("Hm.", "Wait.", "rain"))
    assert "Reasoning: high" in prompts[0] or "<|call|>" not in rig.family.ends
