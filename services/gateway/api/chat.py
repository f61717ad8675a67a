"""A chat in the body of /v1/chat/completions or /tokenize, and the pieces that the other APIs share with it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from splitfire.chat.chat_format import Chat
from splitfire.chat.reasoning import thinking_variables
from splitfire.chat.tools.calls import MAX_TOOLS, Tool, ToolUse
from splitfire.chat.tools.history import earlier_call
from splitfire.errors import RequestError
from splitfire.services.gateway.api.fields import Fields
from splitfire.services.gateway.params import MAX_MESSAGES, MAX_PARTS

Turn = dict[str, Any]


def read_chat(body: Fields) -> Chat:
    body.require("messages", list)
    tools = [read_tool(_function(tool), "parameters") for tool in body.objects("tools", MAX_TOOLS)]
    return Chat(
        [_message(message) for message in body.objects("messages", MAX_MESSAGES)],
        body.get("add_special_tokens", bool),
        body.get("add_generation_prompt", bool),
        read_tool_use(body, tools, lambda tool: _function(tool).require("name", str)),
        template_variables(body, effort_variables(body.get("reasoning_effort", str))),
        bool(body.get("continue_final_message", bool)),
    )


def read_tool(fields: Fields, schema_field: str) -> Tool:
    name, description = fields.require("name", str), fields.get("description", str)
    return Tool(name, description, fields.get(schema_field, dict), bool(fields.get("strict", bool)))


def read_tool_use(body: Fields, tools: Sequence[Tool], name_of: Callable[[Fields], str]) -> ToolUse:
    """Both of OpenAI's APIs. They differ in how `tool_choice` refers to a tool."""
    parallel = body.get("parallel_tool_calls", bool) is not False
    if not isinstance(body.raw.get("tool_choice"), dict):
        return ToolUse(tools, body.get("tool_choice", str) or "auto", None, parallel)
    choice = body.child("tool_choice")
    if choice.get("type", str) != "allowed_tools":
        return ToolUse(tools, "required", [name_of(choice)], parallel=False)
    allowed = choice.child("allowed_tools") if "allowed_tools" in choice.raw else choice
    names = [name_of(tool) for tool in allowed.objects("tools", MAX_TOOLS)]
    return ToolUse(tools, allowed.get("mode", str) or "auto", names, parallel)


def effort_variables(effort: str | None) -> dict[str, Any]:
    return {} if effort is None else {"reasoning_effort": effort, **thinking_variables(effort != "none")}


def template_variables(body: Fields, implied: dict[str, Any]) -> dict[str, Any]:
    return implied | (body.get("chat_template_kwargs", dict) or {})


def read_text(fields: Fields, name: str, kinds: Sequence[str]) -> str:
    """A string, or an array of parts of these kinds."""
    if not isinstance(fields.raw.get(name), list):
        return fields.require(name, str)
    return "\n".join(part_text(part, kinds) for part in fields.objects(name, MAX_PARTS))


def part_text(part: Fields, kinds: Sequence[str]) -> str:
    kind = part.require("type", str)
    if kind not in kinds:
        raise wrong_type(part, "text parts")
    return part.require("refusal" if kind == "refusal" else "text", str)


def wrong_type(fields: Fields, taken: str) -> RequestError:
    field, kind = fields.path("type"), fields.require("type", str)
    return RequestError(f"{field} is {kind[:40]!r}, but this server takes only {taken}", field=field)


def join_turns(turns: Iterable[Turn]) -> list[Turn]:
    """Agents send a turn as several items, and instructions at any point. Many templates refuse both."""
    runs: list[list[Turn]] = []
    for turn in turns:
        if turn["role"] in ("system", "developer"):
            turn = turn | {"role": "user" if runs and runs[-1][0]["role"] != "system" else "system"}
        if runs and runs[-1][0]["role"] == turn["role"] != "tool":
            runs[-1].append(turn)
        else:
            runs.append([turn])
    return list(map(_joined, runs))


def _joined(run: list[Turn]) -> Turn:
    turn = run[0] | {"content": "\n\n".join(part["content"] for part in run if part.get("content"))}
    if thoughts := [part["reasoning_content"] for part in run if part.get("reasoning_content")]:
        turn["reasoning_content"] = "\n\n".join(thoughts)
    if calls := [call for part in run for call in part.get("tool_calls", ())]:
        turn["tool_calls"] = calls
    return turn


def _function(tool: Fields) -> Fields:
    if tool.get("type", str) not in (None, "function"):
        raise wrong_type(tool, "functions")
    return tool.child("function")


def _message(fields: Fields) -> Turn:
    """Templates test whether a key is there, so only those that were sent are."""
    role = fields.require("role", str)
    is_empty = role in ("assistant", "function") and fields.raw.get("content") is None
    message: Turn = {"role": role, "content": "" if is_empty else read_text(fields, "content", ("text", "refusal"))}
    for name in ("name", "tool_call_id"):
        if (value := fields.get(name, str)) is not None:
            message[name] = value
    if reasoning := fields.get("reasoning_content", str) or fields.get("reasoning", str):
        message["reasoning_content"] = reasoning
    if calls := fields.objects("tool_calls", MAX_PARTS):
        message["tool_calls"] = list(map(_tool_call, calls))
    return message


def _tool_call(call: Fields) -> dict[str, Any]:
    function = _function(call)
    arguments = function.raw.get("arguments")
    arguments = arguments if isinstance(arguments, dict) else function.get("arguments", str) or ""
    return earlier_call(call.get("id", str) or "", function.require("name", str), arguments)
