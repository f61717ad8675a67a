"""The prompts and the detected formats of the published templates that need more than a history's repair."""

import pytest

from splitfire.chat.chat_format import ChatFormat
from splitfire.chat.reasoning import EFFORTS, effort_variables, thinking_variables
from splitfire.chat.template import ChatTemplate
from splitfire.errors import ConfigError
from splitfire.tokenizer.tokenizer import Tokenizer
from support.histories import TEMPLATES, TOOLS, as_chat

pytestmark = pytest.mark.skipif(not TEMPLATES, reason="the published templates are not beside this checkout")

USER, ANSWER = {"role": "user", "content": "U"}, {"role": "assistant", "content": "A"}
CALLS = [{"id": key, "function": {"name": "f", "arguments": {"a": key}}} for key in "xy"]
STEP = [
    {"role": "assistant", "content": "T", "reasoning_content": "R", "tool_calls": CALLS},
    *({"role": "tool", "tool_call_id": key, "content": key.upper()} for key in "xy"),
]


@pytest.fixture(scope="module")
def chat_format(make_sentencepiece):
    tokenizer = Tokenizer(make_sentencepiece())

    def make(model, *parsers):
        source = next(source for name, source in TEMPLATES.items() if model in name)
        return ChatFormat(ChatTemplate(source, tokenizer.named_tokens), tokenizer, *parsers)

    return make


@pytest.mark.parametrize(
    ("model", "flags", "calls", "closing"),
    [
        ("gpt-oss", ("openai", "openai_gptoss"), "harmony", "<|end|>"),
        ("gemma-4", ("gemma4", "gemma4"), "gemma4", "<channel|>"),
        ("gemma-3", (), "hermes", None),
        ("GLM-4.5", ("glm47", "glm45"), "glm45", "</think>"),
        ("GLM-4.7", ("glm45", "glm47"), "glm47", "</think>"),
        ("Ministral", ("mistral", "mistral"), "mistral_args", "[/THINK]"),
        ("granite-4", ("granite4",), "hermes", None),
        ("SmolLM3", ("hermes", "qwen3"), "hermes", "</think>"),
        ("Qwen3-VL", ("hermes",), "hermes", None),
        ("Qwen2.5-VL", ("hermes",), "hermes", None),
    ],
)
def test_the_template_chooses_what_vllms_flags_name(chat_format, model, flags, calls, closing):
    found, named = chat_format(model), chat_format(model, *flags)
    assert (found.format.name, found.reasoning and found.reasoning.closing) == (calls, closing)
    assert (named.format, named.reasoning) == (found.format, found.reasoning)


@pytest.mark.parametrize(("flags", "cause"), [(["hermes"], "--tool-call-parser"), ([None, "qwen3"], "--reasoning")])
def test_harmony_goes_with_no_other_parser(chat_format, flags, cause):
    with pytest.raises(ConfigError, match=cause):
        chat_format("gpt-oss", *flags)


def test_gpt_oss_gets_an_effort_that_it_knows(chat_format):
    ours = chat_format("gpt-oss")

    def shown(variables):
        return ours.render(as_chat([USER], template_variables=variables)).partition("Reasoning: ")[2].split()[0]

    assert [shown(effort_variables(effort)) for effort in EFFORTS] == ["low"] * 3 + ["medium"] + ["high"] * 3
    assert list(map(shown, ({}, thinking_variables(True), thinking_variables(False)))) == ["medium", "medium", "low"]
    assert shown(thinking_variables(False) | {"reasoning_effort": "high"}) == "high"


def test_gpt_oss_sees_its_reasoning_until_it_answers_and_its_preambles_always(chat_format):
    calls = "".join(
        f'<|start|>assistant to=functions.f<|channel|>commentary json<|message|>{{"a": "{key}"}}<|call|>'
        f'<|start|>functions.f to=assistant<|channel|>commentary<|message|>"{key.upper()}"<|end|>'
        for key in "xy"
    )
    thought, preamble, answer = (
        f"<|start|>assistant<|channel|>{channel}<|message|>{text}<|end|>"
        for channel, text in (("analysis", "R"), ("commentary", "T"), ("final", "A"))
    )
    user, ours = "<|start|>user<|message|>U<|end|>", chat_format("gpt-oss")
    assert ours.render(as_chat([USER, *STEP])).endswith(f"{user}{thought}{preamble}{calls}<|start|>assistant")
    later = ours.render(as_chat([USER, *STEP, ANSWER, USER]))
    assert later.endswith(f"{user}{preamble}{calls}{answer}{user}<|start|>assistant")


def with_parameters(**properties):
    return as_chat([USER], [{"function": {"name": "f", "parameters": {"type": "object", "properties": properties}}}])


def test_gpt_oss_is_shown_a_default_of_any_type(chat_format):
    chat = with_parameters(a={"type": "integer", "enum": [1], "default": 1}, b={"enum": ["c", None], "default": None})
    assert "a?: number, // default: 1,\nb?: any, // default: null,\n" in chat_format("gpt-oss").render(chat)


def test_gemma_4_is_shown_parameters_that_are_named_as_keywords(chat_format):
    chat = with_parameters(
        description={"type": "string"}, a={"type": "object", "properties": {"type": {"type": "null"}}}
    )
    shown = "properties:{a:{properties:{type:{type:`NULL`}},type:`OBJECT`},description:{type:`STRING`}}"
    assert shown in chat_format("gemma-4").render(chat).replace('<|"|>', "`")


def test_gemma_4_is_always_left_in_an_open_turn(chat_format):
    ours, thinking = chat_format("gemma-4"), {"template_variables": thinking_variables(True)}
    assert ours.render(as_chat([USER, *STEP], TOOLS, **thinking)).endswith("<tool_response|>T<turn|>\n<|turn>model\n")
    stray = {"role": "tool", "tool_call_id": "z", "content": "Z"}
    text = ours.render(as_chat([USER, STEP[0] | {"content": ""}, *STEP[1:], stray], TOOLS))
    assert text.endswith('<|tool_response>response:unknown{value:<|"|>Z<|"|>}<tool_response|>')


def test_ministral_sees_its_earlier_reasoning(chat_format):
    text = chat_format("Ministral").render(as_chat([USER, ANSWER | {"reasoning_content": "R"}, USER]))
    assert text.endswith("[INST]U[/INST][THINK]R[/THINK]A</s>[INST]U[/INST]")
