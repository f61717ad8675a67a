"""Any valid history renders with any published template, with nothing lost, and as in `transformers` where it can."""

import json
import random
import re
from functools import cache

import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from splitfire.chat.chat_format import ChatFormat
from splitfire.chat.reasoning import EFFORTS, effort_variables
from splitfire.chat.template import ChatTemplate
from splitfire.errors import RequestError
from splitfire.tokenizer.tokenizer import Tokenizer
from support.cluster import FULL
from support.histories import (
    ALL_TEMPLATES,
    CONTROL_TOKEN,
    TEMPLATES,
    TOOLS,
    as_chat,
    canonical,
    each_template,
    missing,
    random_history,
)
from support.tool_samples import parse

HISTORIES = 400 if FULL else 60
NEMO, MINISTRAL = "mistralai--Mistral-Nemo-Instruct-2407", "mistralai--Ministral-3-14B-Reasoning-2512"
SYSTEM, USER, ANSWER = ({"role": role, "content": role[0].upper()} for role in ("system", "user", "assistant"))
needs_templates = pytest.mark.skipif(not TEMPLATES, reason="the published templates are not beside this checkout")


def calling(text, *arguments, name="read_file"):
    calls = [
        {"id": f"call_{at}", "type": "function", "function": {"name": name, "arguments": json.dumps(each)}}
        for at, each in enumerate(arguments)
    ]
    return {"role": "assistant", "content": text, "tool_calls": calls}


RESULT = {"role": "tool", "tool_call_id": "call_0", "content": "R"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A token for each byte, and for each control token that a supported template spells."""
    folder, alphabet = tmp_path_factory.mktemp("bytes"), sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(models.BPE({letter: at for at, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    spelled = re.findall(CONTROL_TOKEN, "".join(TEMPLATES.values()))
    backend.add_special_tokens(["<s>", "</s>", *sorted(set(spelled))])
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    return folder


@pytest.fixture(scope="module")
def chat_format(folder):
    tokenizer = Tokenizer(folder)
    return cache(
        lambda name: ChatFormat(ChatTemplate(ALL_TEMPLATES.get(name, name), tokenizer.named_tokens), tokenizer)
    )


@pytest.fixture(scope="module")
def theirs(folder):
    return PreTrainedTokenizerFast.from_pretrained(folder)


def with_extras(messages, rng):
    """Gives some messages reasoning, a name, or white space around their text or in its place."""
    for message in messages:
        if message["role"] == "assistant" and rng.random() < 0.2:
            message["reasoning_content"] = "Hm."
        if rng.random() < 0.1:
            message["name"] = "read_file"
        if rng.random() < 0.15:
            message["content"] = f"\n {message['content'] or ''} \n"
    return messages


def differs_on_purpose(name, messages, tools):
    """Returns whether the prompt is to be better than the template's own, in one of the ways that the docs list."""
    calls = [call["id"] for message in messages for call in message.get("tool_calls", ())]
    results = [message["tool_call_id"] for message in messages if message["role"] == "tool"]
    return (
        any(message["role"] == "developer" for message in messages)
        or ("Kimi-K2.5" in name and (tools or not all(each.startswith("functions.") for each in calls)))
        or (calls != results and (name != NEMO or sorted(calls) != sorted(results)))
        # These have no tool format, and would show a role that the model never saw, or a result as the user's words.
        or (results and re.search("Qwen2.5-VL|gemma-3|SmolLM3", name))
    )


def as_documented(name, messages, variables):
    """Returns the history and the variables in the form that the model's card gives to `transformers`."""
    turns = canonical(messages)
    for turn in filter(lambda turn: "reasoning_content" in turn, turns):
        if "gpt-oss" in name:
            turn["thinking"] = turn["reasoning_content"]
        elif name == MINISTRAL:
            thinking = {"type": "thinking", "thinking": turn["reasoning_content"]}
            turn["content"] = [thinking, {"type": "text", "text": turn["content"]}]
    return turns, {"reasoning_effort": "low"} if variables and "gpt-oss" in name else variables


@each_template()
def test_no_history_is_refused_or_loses_text_and_most_are_those_of_transformers(name, chat_format, theirs):
    ours, rng, compared = chat_format(name), random.Random(name), 0
    for _ in range(HISTORIES):
        messages, tools = with_extras(random_history(rng), rng), rng.choice([TOOLS, None])
        variables = rng.choice([{}, {}, effort_variables("none")])
        continued = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1] and rng.random() < 0.5
        text = ours.render(as_chat(messages, tools, continue_final_message=continued, template_variables=variables))
        assert not missing(messages, text), (messages, text)
        assert not tools or "touch_file" in text, (messages, text)
        options = {"add_generation_prompt": not continued, "continue_final_message": continued, "tokenize": False}
        turns, given = as_documented(name, messages, variables)
        try:
            expected = theirs.apply_chat_template(turns, tools, chat_template=TEMPLATES[name], **options, **given)
        except Exception:  # the template does not take this history as it is
            continue
        loses = missing(messages, expected) or (tools and "touch_file" not in expected)
        if "gemma-4" in name and expected.endswith("<turn|>\n"):  # the template has left out its generation prompt
            expected += "<|turn>model\n<|channel>thought\n<channel|>"
        if not loses and not differs_on_purpose(name, messages, tools):
            assert text == expected, messages
            assert ours.encode(text, add_special_tokens=False) == theirs.encode(expected, add_special_tokens=False)
            compared += 1
    assert compared >= 3


@pytest.mark.full
@each_template(sorted(ALL_TEMPLATES.keys() - TEMPLATES.keys()))
def test_other_families_templates_lose_nothing_either(name, chat_format):
    rng = random.Random(name)
    for _ in range(100):
        messages = random_history(rng)
        text = chat_format(name).render(as_chat(messages, rng.choice([TOOLS, None])))
        assert not missing(messages, text), (messages, text)


@each_template()
@pytest.mark.parametrize("prefix", ["It is", "It is ", "\nIt\n\n", "", "<think>\nHm", "<think>Hm</think>So"])
def test_a_final_message_is_continued_as_in_transformers(name, prefix, chat_format, theirs):
    messages = [USER, ANSWER, USER, {"role": "assistant", "content": prefix}]
    options = {"chat_template": TEMPLATES[name], "tokenize": False}
    text = chat_format(name).render(as_chat(messages, continue_final_message=True))
    if "</think>" in prefix and prefix not in theirs.apply_chat_template(messages, **options):
        assert text.endswith("So")  # the template rewrites the block, which `transformers` takes for a loss
    else:
        assert text == theirs.apply_chat_template(messages, continue_final_message=True, **options)


@each_template()
def test_the_calls_that_a_template_renders_parse_back_in_any_chunking(name, chat_format):
    types = {"text": "string", "count": "integer", "on": "boolean", "list": "array", "none": ["string", "null"]}
    schema = {"type": "object", "properties": {key: {"type": kind} for key, kind in types.items()}}
    tools = [{"type": "function", "function": {"name": "edit", "description": "Edits.", "parameters": schema}}]
    long = {
        "text": ' a "b" \\ {c}\n</parameter> é😀\n' * 4,
        "count": 7,
        "on": True,
        "list": [{"a": None}],
        "none": None,
    }
    ours, rng = chat_format(name), random.Random(0)
    for arguments in ([long], [{}], [{"text": "7"}, long][: 1 if re.search("Llama-3|gpt-oss", name) else 2]):
        chat = as_chat([USER], tools, template_variables=effort_variables("none"))
        prompt = ours.render(chat)
        whole = ours.render(as_chat([USER, calling("", *arguments, name="edit")], tools, add_generation_prompt=False))
        start = whole.rindex(ours.format.markers[0] if "Llama-3" not in name else '{"name"', 0, whole.rindex("edit"))
        if len(arguments) == 2 and ours.format.markers[0] in ours.format.between:
            start = whole.rindex(ours.format.markers[0], 0, start)
        completion = re.split(
            r"</s>|<\|im_end\|>|<\|eot_id\|>|<.end.of.(?:sentence|text).>|<end_of_turn>|<\|tool_response>",
            whole[start:],
        )[0]
        output = ours.output_format(chat, ours.encode(prompt.removesuffix("<think>\n"), add_special_tokens=False))
        for size in (1, rng.randint(2, 9), len(completion)):
            pieces = [completion[at : at + size] for at in range(0, len(completion), size)]
            assert parse(output.new_parser(), pieces) == ("", "", [("edit", each) for each in arguments])


@needs_templates
def test_repairs_leave_no_trace_in_mistrals_prompts(chat_format):
    loop = [calling("T", {}), RESULT]
    call = '[TOOL_CALLS][{"name": "read_file", "arguments": {}, "id": "00000000N"}]</s>'
    first, second = (
        f'T{call}[TOOL_RESULTS]{{"content": R, "call_id": "00000000N"}}[/TOOL_RESULTS]'.replace("00N", f"00{n}")
        for n in "01"
    )
    assert (
        chat_format(NEMO).render(as_chat([SYSTEM, USER, USER, *loop, USER, *loop]))
        == f"<s>[INST]U\n\nU[/INST]{first}[INST]S\n\nU[/INST]{second}"
    )
    assert chat_format(MINISTRAL).render(as_chat([SYSTEM, USER, *loop, USER, {**ANSWER, "content": ""}, USER])) == (
        "<s>[SYSTEM_PROMPT]S[/SYSTEM_PROMPT][INST]U[/INST]T[TOOL_CALLS]read_file[ARGS]{}</s>"
        "[TOOL_RESULTS]R[/TOOL_RESULTS][INST]U\n\nU[/INST]"
    )


@needs_templates
def test_kimi_k2s_template_may_keep_its_own_list_of_ids(chat_format):
    text = chat_format("moonshotai--Kimi-K2-Instruct").render(as_chat([USER, calling("", {}), RESULT], TOOLS))
    assert "## Return of functions.read_file:0\nR" in text


def test_a_templates_own_list_is_new_in_each_rendering(chat_format):
    ours = chat_format("{% set seen = [] %}{% set _ = seen.append(messages[0].content) %}{{ seen }}")
    assert [ours.render(as_chat([message])) for message in (USER, USER)] == ["['U']"] * 2


CHOOSY = (
    "{% set effort = reasoning_effort | default('xhigh') %}"
    "{% if enable_thinking is not false and effort not in ('xhigh', 'medium', 'low') %}"
    "{{ raise_exception('Unexpected reasoning effort') }}{% endif %}{{ effort }} {{ messages[0].content }}"
)


def test_an_effort_that_the_template_refuses_becomes_the_nearest(chat_format):
    def shown(effort, source=CHOOSY):
        return chat_format(source).render(as_chat([USER], template_variables=effort_variables(effort))).split()[0]

    assert list(map(shown, EFFORTS)) == ["none", "low", "low", "medium", "xhigh", "xhigh", "xhigh"]
    assert list(map(shown, (0.0, 0.5, 0.99))) == ["low", "medium", "xhigh"]
    assert shown("high", "{{ raise_exception('no') if reasoning_effort }}{{ messages[0].content }}") == "U"
    with pytest.raises(RequestError, match="Unexpected reasoning effort"):
        shown("tremendous")


@needs_templates
def test_kimi_k25_is_shown_typescript_declarations(chat_format):
    def declared(parameters, description="Finds.\n\nSlowly."):
        tool = {"function": {"name": "find", "description": description, "parameters": parameters}}
        text = chat_format("moonshotai--Kimi-K2.5").render(as_chat([USER], [tool]))
        return text.partition("<|im_middle|>")[2].partition("<|im_end|>")[0]

    schema = {
        "type": "object",
        "properties": {
            "where": {"$ref": "#/$defs/Place"},
            "tags": {"type": "array", "items": {"type": "string", "minLength": 1}, "maxItems": 3},
            "exact": {"type": "boolean", "default": False},
            "query": {"type": ["string", "null"], "description": "What."},
            "mode": {"anyOf": [{"enum": ["a", 1]}, {"type": "integer"}], "default": "a"},
        },
        "required": ["where", "query"],
        "$defs": {"Place": {"type": "object", "description": "A place.", "additionalProperties": {"type": "number"}}},
    }
    assert declared(schema).splitlines() == [
        *("# Tools", "", "## functions", "namespace functions {"),
        *("// A place.", "interface Place {", "  [k: string]: number", "}"),
        *("// Finds.", "", "// Slowly.", "type find = (_: {"),
        *("  // What.", "  query: string | null,", "  where: Place,"),
        *("  // Default: False", "  exact?: boolean,", '  // Default: "a"', '  mode?: "a" | 1 | number,'),
        *("  // maxItems: 3", "  tags?: Array<", "    // minLength: 1", "    string", "  >", "}) => any;", "}"),
    ]
    assert "type find = (_: {}) => any;" in declared(None, "")
    assert json.loads(declared({"properties": {"a": {"oneOf": []}}}))[0]["function"]["name"] == "find"
