"""Puts a chat's system messages, tools, calls and results in the form that its template expects."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

import orjson

from splitfire.chat.template import Message
from splitfire.chat.tools.calls import Tool
from splitfire.chat.tools.capabilities import TemplateCapabilities
from splitfire.chat.tools.formats import Format
from splitfire.chat.tools.literals import to_json
from splitfire.chat.tools.writing import write_calls, write_result, write_tools

_RESULT_ROLES = ("tool", "function")
_SYSTEM_ROLES = ("system", "developer")


def earlier_call(call_id: str, name: str, arguments: str | dict[str, Any]) -> dict[str, Any]:
    """Returns an item of a message's `tool_calls`. Arguments that are no JSON object are wrapped in one."""
    if isinstance(arguments, str):
        try:
            value = orjson.loads(arguments or "{}")
        except orjson.JSONDecodeError:
            value = None
        arguments = value if isinstance(value, dict) else {"arguments": arguments}
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def has_later_system(messages: Sequence[Message]) -> bool:
    return any(message["role"] in _SYSTEM_ROLES for message in messages[1:])


def with_one_system(messages: Sequence[Message]) -> list[Message]:
    """Joins the system messages that open a chat, and makes each later one a user's."""
    opening = list(takewhile(lambda message: message["role"] in _SYSTEM_ROLES, messages))
    joined = [{**opening[0], "content": "\n\n".join(each["content"] for each in opening)}] if opening else []
    later = messages[len(opening) :]
    return [*joined, *({**each, "role": "user"} if each["role"] in _SYSTEM_ROLES else each for each in later)]


def has_tool_turns(messages: Sequence[Message]) -> bool:
    return any("tool_calls" in message or message["role"] in _RESULT_ROLES for message in messages)


def adapt(
    messages: Sequence[Message], tools: Sequence[Tool], format: Format, capabilities: TemplateCapabilities
) -> list[Message]:
    turns: list[Message] = []
    number = 0
    for message, results in _exchanges(messages):
        calls = message.get("tool_calls", ()) if message else ()
        ids = [call["id"] for call in calls]
        if format.history_id:
            ids = [
                format.history_id.format(name=call["function"]["name"], number=number + at)
                for at, call in enumerate(calls)
            ]
        results = _match(results, [call["id"] for call in calls], ids)
        calls = [{**call, "id": call_id} for call, call_id in zip(calls, ids, strict=True)]
        if message and not capabilities.shows_parallel_calls:
            for call in calls[:-1]:
                turns += [
                    _with_calls(message, [call], format, capabilities, number),
                    *_shown(results[:1], capabilities),
                ]
                message, results = {"role": message["role"], "content": ""}, results[1:]
            calls = calls[-1:]
        if message:
            turns.append(_with_calls(message, calls, format, capabilities, number) if calls else message)
        turns += _shown(results, capabilities)
        number += len(ids)
    return (
        _with_tools(turns, write_tools(format, tools), capabilities)
        if tools and not capabilities.shows_tools
        else turns
    )


def _exchanges(messages: Sequence[Message]) -> Iterator[tuple[Message | None, list[Message]]]:
    """Yields each message, with the results that follow it."""
    last: Message | None = None
    results: list[Message] = []
    for message in messages:
        if message["role"] in _RESULT_ROLES:
            results.append(message)
        else:
            yield last, results
            last, results = message, []
    yield last, results


def _match(results: list[Message], sent_ids: list[str], shown_ids: list[str]) -> list[Message]:
    """Orders results as their calls are, since most templates show no ids. One with no known id keeps its position."""
    places = {call_id: at for at, call_id in enumerate(sent_ids)} if len(set(sent_ids)) == len(sent_ids) else {}
    placed = sorted((places.get(result.get("tool_call_id", ""), at), at) for at, result in enumerate(results))
    return [
        {**results[at], "role": "tool"} | ({"tool_call_id": shown_ids[place]} if place < len(shown_ids) else {})
        for place, at in placed
    ]


def _with_calls(
    message: Message, calls: Sequence[Message], format: Format, capabilities: TemplateCapabilities, number: int
) -> Message:
    turn = {key: value for key, value in message.items() if key != "tool_calls"}
    if not capabilities.shows_calls:
        written = write_calls(format, [call["function"] for call in calls], number)
        return turn | {"content": f"{turn['content']}\n{written}" if turn["content"] else written}
    if capabilities.string_arguments:
        calls = [
            {**call, "function": {**call["function"], "arguments": to_json(call["function"]["arguments"])}}
            for call in calls
        ]
    return turn | {"tool_calls": calls} | ({"content": None} if capabilities.null_content else {})


def _shown(results: list[Message], capabilities: TemplateCapabilities) -> list[Message]:
    if capabilities.shows_results or not results:
        return results
    return [{"role": "user", "content": "\n".join(write_result(result["content"]) for result in results)}]


def _with_tools(turns: list[Message], text: str, capabilities: TemplateCapabilities) -> list[Message]:
    first = turns[0]
    if first["role"] in _SYSTEM_ROLES:
        return [{**first, "content": f"{first['content']}\n\n{text}"}, *turns[1:]]
    if capabilities.shows_system:
        return [{"role": "system", "content": text}, *turns]
    return [{**first, "content": f"{text}\n\n{first['content'] or ''}"}, *turns[1:]]
