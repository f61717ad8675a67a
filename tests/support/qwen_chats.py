"""Qwen's published chat templates, and a conversation with tools to try them on."""

import pytest

from support.pinned import PUBLISHED

MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Its name."},
        "zip": {"type": "string"},
        "days": {"type": "integer"},
        "metric": {"type": "boolean"},
        "hours": {"type": "array", "items": {"type": "number"}},
        "note": {"type": ["string", "null"]},
    },
    "required": ["city"],
}
FUNCTION = {"name": "weather", "description": "The weather in a city.", "parameters": SCHEMA}
ARGUMENTS = [{"city": "Huế", "zip": "53000", "days": 2, "metric": True, "hours": [6, 18.5]}, {"city": " a\n<b> "}]
QUESTION = {"role": "user", "content": "Is it raining in Huế?"}
CALLING = {
    "role": "assistant",
    "content": "I will look.",
    "reasoning_content": "Two places.",
    "tool_calls": [
        {"id": f"call_{at}", "type": "function", "function": {"name": "weather", "arguments": arguments}}
        for at, arguments in enumerate(ARGUMENTS)
    ],
}
RESULTS = [{"role": "tool", "tool_call_id": f"call_{at}", "content": text} for at, text in enumerate(["rain", "sun"])]
ANSWER = {"role": "assistant", "content": "Yes.", "reasoning_content": "It said rain."}
LOOP = [{"role": "system", "content": "Be brief."}, QUESTION, CALLING, *RESULTS]

needs_templates = pytest.mark.skipif(
    not PUBLISHED.is_dir(), reason="the published templates are not beside this checkout"
)


def template_of(name):
    """Qwen3-Next's two are Qwen3's, with no thinking at all, or with a generation prompt that always opens it."""
    if name == "Qwen3-Next-Instruct":
        return template_of("Qwen3-VL-2B-Instruct")
    if name == "Qwen3-Next-Thinking":
        turns, switch, _ = template_of("Qwen3-0.6B").rpartition("{%- if enable_thinking")
        assert switch
        return turns + "{{- '<think>\\n' }}{%- endif %}"
    return (PUBLISHED / f"Qwen--{name}/chat_template.jinja").read_text()
