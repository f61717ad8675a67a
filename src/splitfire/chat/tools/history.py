"""Puts a chat's tools, tool calls and results in the form that its template expects."""

import re
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import orjson

from splitfire.chat.template import Message
from splitfire.chat.tools.calls import Tool
from splitfire.chat.tools.capabilities import TemplateCapabilities
from splitfire.chat.tools.formats import Format
from splitfire.chat.tools.literals import to_json
from splitfire.chat.tools.writing import write_calls, write_result, write_tools

SYSTEM_ROLES = ("system", "developer")
RESULT_ROLES = ("tool", "function")


def earlier_call(call_id: str, name: str, arguments: str | dict[str, Any]) -> dict[str, Any]:
    """Returns an item of a message's `tool_calls`. Arguments that are no JSON object are wrapped in one."""
    if isinstance(arguments, str):
        try:
            value = orjson.loads(arguments or "{}")
        except orjson.JSONDecodeError:
            value = None
        arguments = value if isinstance(value, dict) else {"arguments": arguments}
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def has_tool_turns(messages: Sequence[Message]) -> bool:
    return any("tool_calls" in message or message["role"] in RESULT_ROLES for message in messages)


def adapt(
    messages: Sequence[Message], tools: Sequence[Tool], format: Format, capabilities: TemplateCapabilities
) -> list[Message]:
    """Pairs each result with its call, and writes as text whatever the template has no place for."""
    turns: list[Message] = []
    numbers = count() if _has_foreign_ids(messages, format) else None
    for message, results in _with_results(messages):
        calls = message.get("tool_calls", ()) if message else ()
        sent_ids = [call["id"] for call in calls]
        if numbers and format.history_ids:
            write_id = format.history_ids.template.format
            calls = [{**call, "id": write_id(name=call["function"]["name"], number=next(numbers))} for call in calls]
        results = _paired(results, sent_ids, [call["id"] for call in calls], capabilities)
        if not message or not calls:
            turns += [*filter(None, [message]), *_shown(results, capabilities)]
            continue
        groups = [calls] if capabilities.shows_parallel_calls else [[call] for call in calls]
        for at, group in enumerate(groups):
            turn = {**({"role": message["role"], "content": ""} if at else message), "tool_calls": group}
            turns.append(turn if capabilities.shows_calls else calls_as_text(turn, format))
            turns += _shown(results[at : at + 1 if at + 1 < len(groups) else None], capabilities)
    if tools and not capabilities.shows_tools:
        return _with_tools(turns, write_tools(format, tools), capabilities)
    return turns


def calls_as_text(message: Message, format: Format) -> Message:
    """Returns the message with its calls written at the end of its text, in the model's format."""
    calls = message["tool_calls"]
    written = write_calls(format, [call["function"] for call in calls], _number_in(calls[0]["id"]))
    turn = {key: value for key, value in message.items() if key != "tool_calls"}
    return turn | {"content": f"{turn['content']}\n{written}" if turn["content"] else written}


def results_as_user(results: Sequence[Message]) -> Message:
    return {"role": "user", "content": "\n".join(write_result(result["content"]) for result in results)}


def with_native_calls(message: Message, capabilities: TemplateCapabilities) -> Message:
    """Returns the message with its calls' arguments, and its content beside them, typed as the template wants."""
    if "tool_calls" not in message:
        return message
    calls = message["tool_calls"]
    if capabilities.string_arguments:
        calls = [
            {**call, "function": {**call["function"], "arguments": to_json(call["function"]["arguments"])}}
            for call in calls
        ]
    return {**message, "tool_calls": calls} | ({"content": None} if capabilities.null_content else {})


def _has_foreign_ids(messages: Sequence[Message], format: Format) -> bool:
    """Returns whether a call's id is not of the form that the model was trained on, and would imitate."""
    ids = format.history_ids
    return ids is not None and not all(
        re.fullmatch(ids.pattern, call["id"]) for message in messages for call in message.get("tool_calls", ())
    )


def _number_in(call_id: str) -> int:
    """Returns the number at the end of an id such as Kimi's, whose calls spell it."""
    digits = call_id[-9:].rpartition(":")[2]
    return int(digits) if digits.isdecimal() else 0


def _with_results(messages: Sequence[Message]) -> Iterator[tuple[Message | None, list[Message]]]:
    """Yields each message, with the results that follow it."""
    last: Message | None = None
    results: list[Message] = []
    for message in messages:
        if message["role"] in RESULT_ROLES:
            results.append(message)
        else:
            yield last, results
            last, results = message, []
    yield last, results


def _paired(
    results: list[Message], sent_ids: list[str], shown_ids: list[str], capabilities: TemplateCapabilities
) -> list[Message]:
    """Orders results as their calls are, since most templates show no ids. One with no known id keeps its position."""
    places = {call_id: at for at, call_id in enumerate(sent_ids)} if len(set(sent_ids)) == len(sent_ids) else {}
    placed = [(places.get(result.get("tool_call_id", ""), at), at) for at, result in enumerate(results)]
    if not (capabilities.shows_result_ids and capabilities.shows_parallel_calls and sent_ids == shown_ids):
        placed.sort()
    return [
        {**results[at], "role": "tool"} | ({"tool_call_id": shown_ids[place]} if place < len(shown_ids) else {})
        for place, at in placed
    ]


def _shown(results: list[Message], capabilities: TemplateCapabilities) -> list[Message]:
    return results if capabilities.shows_results or not results else [results_as_user(results)]


def _with_tools(turns: list[Message], text: str, capabilities: TemplateCapabilities) -> list[Message]:
    first = turns[0]
    if first["role"] in SYSTEM_ROLES:
        return [{**first, "content": f"{first['content']}\n\n{text}"}, *turns[1:]]
    if capabilities.shows_system:
        return [{"role": "system", "content": text}, *turns]
    if first["role"] != "user":
        return [{"role": "user", "content": text}, *turns]
    return [{**first, "content": f"{text}\n\n{first['content']}"}, *turns[1:]]
