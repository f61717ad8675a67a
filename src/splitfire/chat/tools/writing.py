"""Spells tools, calls and results as plain text, for templates that would leave them out."""

from collections.abc import Mapping, Sequence
from typing import Any

from splitfire.chat.tools.calls import Tool
from splitfire.chat.tools.formats import Format, Slot
from splitfire.chat.tools.gemma_arguments import write_gemma
from splitfire.chat.tools.literals import to_json
from splitfire.chat.tools.pair_arguments import write_pairs

RESULT_TAGS = ("<tool_response>", "</tool_response>")


def write_calls(format: Format, functions: Sequence[Mapping[str, Any]], first_number: int = 0) -> str:
    """Renders tool calls in a family's format. Each of `functions` has a name and arguments."""
    calls = (
        "".join(_write(format, part, function["name"], function["arguments"], number) for part in format.call)
        for number, function in enumerate(functions, first_number)
    )
    marker = format.markers[0] if format.writes_marker else ""
    return marker + "".join(format.opening) + "".join(format.between).join(calls) + "".join(format.closing)


def write_tools(format: Format, tools: Sequence[Tool]) -> str:
    listed = "\n".join(to_json(tool.definition()["function"]) for tool in tools)
    example = write_calls(format, [{"name": "tool_name", "arguments": {"parameter_name": "value"}}])
    return (
        f"You can use these tools, whose parameters are given as JSON schemas:\n{listed}\n\n"
        f"To use a tool, write a call in this form, and wait for its result:\n{example}\n\n"
        "If no tool is needed, answer in plain text."
    )


def write_result(content: str) -> str:
    return f"{RESULT_TAGS[0]}\n{content}\n{RESULT_TAGS[1]}"


def _write(format: Format, part: str | Slot, name: str, arguments: Mapping[str, Any], number: int) -> str:
    match part:
        case Slot.NAME:
            return name
        case Slot.NUMBER:
            return str(number)
        case Slot.CALL_ID:
            return ""
        case Slot.OBJECT:
            return to_json({"name": name, format.arguments_key: arguments})
        case Slot.JSON:
            return to_json(arguments)
        case Slot.KEYWORDS:
            texts = {key: to_json(value) if isinstance(value, str) else repr(value) for key, value in arguments.items()}
            return "(" + ", ".join(f"{key}={text}" for key, text in texts.items()) + ")"
        case Slot.XML:
            texts = {key: value if isinstance(value, str) else to_json(value) for key, value in arguments.items()}
            return "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items()) + "</function>"
        case Slot.PAIRS:
            return write_pairs(arguments, format.after_tag)
        case Slot.GEMMA:
            return write_gemma(arguments)
    return part
