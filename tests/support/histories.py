"""Random chat histories that are valid in OpenAI's API, and the published chat templates to render them with."""

import json
import re
from itertools import count

import pytest

from splitfire.chat.chat_format import Chat
from splitfire.chat.tools.calls import Tool, ToolUse
from splitfire.chat.tools.history import earlier_call
from support.pinned import PUBLISHED

_SUPPORTED = re.compile(r"--(Qwen|DeepSeek-V3$|Llama-3|Mistral|Ministral|Kimi-K2|gpt-oss|gemma|GLM-4|granite|SmolLM3)")
_NAMES = {path.read_text(): path.parent.name for path in sorted(PUBLISHED.glob("*/chat_template.jinja"))}
# Each distinct template's source, by the name of a model that has it.
ALL_TEMPLATES = {name: source for source, name in _NAMES.items()}
TEMPLATES = {name: source for name, source in ALL_TEMPLATES.items() if _SUPPORTED.search(name)}
# The control tokens that the templates spell, other than those that are tags of XML.
CONTROL_TOKEN = r'<[|\uff5c][\w\u2581"]+[|\uff5c]>|<\|\w+>|<\w+\|>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]'

SCHEMA = {"type": "object", "properties": {"path": {"type": "string", "description": "A file."}}, "required": ["path"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Opens a file.", "parameters": SCHEMA}}
    for name in ("read_file", "touch_file")
]
_WORD = re.compile(r"word\d+x")


def each_template(templates=TEMPLATES):
    """Parametrises a test by `name`, or skips it."""
    absent = pytest.param(None, marks=pytest.mark.skip(reason="the published templates are not beside this checkout"))
    return pytest.mark.parametrize("name", list(templates) or [absent])


def random_history(rng, *, orphans=True):
    """Returns messages in the JSON of Chat Completions, in which every text is a unique word, or empty.

    Half are orderly conversations. The rest have their roles in any order, and with `orphans`, calls that have no
    result and results that have no call, as a client leaves them when it trims a history.
    """
    numbers = count()
    orderly = rng.random() < 0.5
    id_of = rng.choice(["call_{}", "abcd{:05d}", "functions.read_file:{}"]).format

    def text(empty=0.1):
        return "" if rng.random() < empty else f"word{next(numbers)}x"

    def said(role):
        return [{"role": role, "content": text(0 if orderly else 0.15)}]

    def exchange():
        calls = [
            {
                "id": id_of(next(numbers)),
                "type": "function",
                "function": {"name": "read_file", "arguments": json.dumps({"path": text(0)})},
            }
            for _ in range(rng.choice([1, 1, 2, 3]))
        ]
        results = [{"role": "tool", "tool_call_id": call["id"], "content": text()} for call in calls]
        if not orderly:
            rng.shuffle(results)
        messages = [{"role": "assistant", "content": text(0.6) or None, "tool_calls": calls}, *results]
        return rng.choice([messages[1:], messages[:-1]]) if orphans and not orderly and rng.random() < 0.2 else messages

    if not orderly:
        roles = rng.choices(["system", "developer", "user", "assistant", None], [2, 1, 5, 3, 4], k=rng.randint(1, 7))
        return [message for role in roles for message in (said(role) if role else exchange())]
    messages = said("system") * rng.randint(0, 1)
    for _ in range(rng.randint(1, 3)):
        messages += said("user")
        for _ in range(rng.choice([0, 0, 1, 2])):
            messages += exchange()
        messages += said("assistant")
    return messages[:-1]


def missing(messages, prompt):
    """Lists the words of a history, in any API's JSON, that the prompt's text does not have exactly once."""
    shown = _WORD.findall(prompt)
    return [word for word in _WORD.findall(json.dumps(messages)) if shown.count(word) != 1]


def canonical(messages):
    """Returns the messages as the gateway hands them to a template, which is also how `transformers` takes them."""
    turns = [message | {"content": message["content"] or ""} for message in messages]
    for turn in turns:
        if "tool_calls" in turn:
            turn["tool_calls"] = [earlier_call(call["id"], **call["function"]) for call in turn["tool_calls"]]
    return turns


def as_chat(messages, tools=(), **options):
    return Chat(canonical(messages), tool_use=ToolUse([Tool(**tool["function"]) for tool in tools or ()]), **options)
