"""Two calls as each family writes them. They are spelled out here, so that the formats' table is not its own proof."""

import json

import pytest

from splitfire.chat.tools.calls import Tool, ToolCall

WEATHER_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city"],
}
TOOLS = [Tool("weather", "The weather in a city.", WEATHER_SCHEMA), Tool("weather-now")]
CALLS = [("weather", {"city": "Huế", "days": 2}), ("weather-now", {})]

_ARGUMENTS = '{"city": "Huế", "days": 2}'
_FIRST, _SECOND = f'{{"name": "weather", "arguments": {_ARGUMENTS}}}', '{"name": "weather-now", "arguments": {}}'


def deepseek(text):
    return text.replace("|", "\uff5c").replace("_", "\u2581")


SAMPLES = {
    "hermes": f"<tool_call>\n{_FIRST}\n</tool_call>\n<tool_call>\n{_SECOND}\n</tool_call>",
    "qwen3_coder": (
        "<tool_call>\n<function=weather>\n<parameter=city>\nHuế\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
        "</function>\n</tool_call>\n<tool_call>\n<function=weather-now>\n</function>\n</tool_call>"
    ),
    "llama3_json": f"{_FIRST}; {_SECOND}".replace("arguments", "parameters"),
    "pythonic": '[weather(city="Huế", days=2), weather-now()]',
    "granite": f"<|tool_call|>[{_FIRST}, {_SECOND}]",
    "mistral_list": f"[TOOL_CALLS][{_FIRST}, {_SECOND}]",
    "mistral_args": f"[TOOL_CALLS]weather[ARGS]{_ARGUMENTS}[TOOL_CALLS]weather-now[ARGS]{{}}",
    "deepseek_v3": deepseek(
        f"<|tool_calls_begin|><|tool_call_begin|>function<|tool_sep|>weather\n```json\n{_ARGUMENTS}\n```"
        "<|tool_call_end|>\n<|tool_call_begin|>function<|tool_sep|>weather-now\n```json\n{}\n```<|tool_call_end|>"
        "<|tool_calls_end|>"
    ),
    "deepseek_v31": deepseek(
        f"<|tool_calls_begin|><|tool_call_begin|>weather<|tool_sep|>{_ARGUMENTS}<|tool_call_end|>"
        "<|tool_call_begin|>weather-now<|tool_sep|>{}<|tool_call_end|><|tool_calls_end|>"
    ),
    "kimi_k2": (
        f"<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>{_ARGUMENTS}"
        "<|tool_call_end|><|tool_call_begin|>functions.weather-now:1<|tool_call_argument_begin|>{}<|tool_call_end|>"
        "<|tool_calls_section_end|>"
    ),
    "glm45": (
        "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Huế</arg_value>\n<arg_key>days</arg_key>\n"
        "<arg_value>2</arg_value>\n</tool_call>\n<tool_call>weather-now\n</tool_call>"
    ),
    "glm47": (
        "<tool_call>weather<arg_key>city</arg_key><arg_value>Huế</arg_value><arg_key>days</arg_key>"
        "<arg_value>2</arg_value></tool_call><tool_call>weather-now</tool_call>"
    ),
    "gemma4": (
        '<|tool_call>call:weather{city:<|"|>Huế<|"|>,days:2}<tool_call|><|tool_call>call:weather-now{}<tool_call|>'
    ),
}


def parse(parser, pieces):
    """Returns the reasoning, the text, and each call's name and arguments. It also checks the calls' deltas."""
    parts = [*(parser.push(piece, last=False) for piece in pieces), parser.push("", last=True)]
    check_deltas(parts)
    calls = [(call.name, json.loads(call.arguments)) for part in parts for call in part.calls]
    return "".join(part.reasoning for part in parts), "".join(part.text for part in parts), calls


def check_deltas(parts):
    """Each call's deltas join to its arguments, and an abandoned call's to no JSON."""
    index, opened = 0, []
    for part in parts:
        completed = []
        for delta in part.call_deltas:
            opened.append(delta)
            assert (delta.index, delta.id, delta.name) == (index, opened[0].id, opened[0].name)
            assert delta.first == (len(opened) == 1)
            if delta.status != "open":
                arguments, index, opened = "".join(each.arguments for each in opened), index + 1, []
                if delta.status == "complete":
                    completed.append(ToolCall(delta.id, delta.name, arguments))
                else:
                    with pytest.raises(json.JSONDecodeError):
                        json.loads(arguments)
        assert tuple(completed) == part.calls
    assert not opened
