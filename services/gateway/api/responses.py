"""A request to OpenAI's /v1/responses. Nothing is stored, so each request has the whole conversation."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import orjson

from splitfire.chat.chat_format import Chat
from splitfire.chat.tools.calls import MAX_TOOLS, Tool
from splitfire.chat.tools.history import earlier_call
from splitfire.errors import RequestError
from splitfire.grammar.constraints import Constraint
from splitfire.services.gateway.api.chat import (
    Turn,
    effort_variables,
    join_turns,
    read_text,
    read_tool,
    read_tool_use,
    template_variables,
    wrong_type,
)
from splitfire.services.gateway.api.fields import Fields
from splitfire.services.gateway.api.ignored import Ignored
from splitfire.services.gateway.api.parse import Call, agent_request
from splitfire.services.gateway.params import MAX_MESSAGES, MAX_PARTS

_STATELESS = "this server stores nothing: send the whole conversation in input"
_REFUSED = {
    "previous_response_id": _STATELESS,
    "conversation": _STATELESS,
    "prompt": _STATELESS,
    "background": "this server stores nothing: wait for the response, or stream it",
    "top_logprobs": "use /v1/chat/completions for log-probabilities",
}
_CLIENT_TOOLS = ("function", "custom")
_MAX_METADATA_BYTES = 256 << 10  # OpenAI allows 16 short pairs. A stream repeats them in many events
_ROLES = ("system", "developer", "user", "assistant")
_TEXT_PARTS = ("input_text", "output_text", "text", "refusal")
# A custom tool takes free text. No open model has a form for that, so it is shown as a function of one string.
CUSTOM_KEY = "input"
_CUSTOM_SCHEMA = {"type": "object", "properties": {CUSTOM_KEY: {"type": "string"}}, "required": [CUSTOM_KEY]}
# What a response repeats of its request, each with its default.
_ECHOED: dict[str, Any] = {
    **dict.fromkeys(("instructions", "max_output_tokens", "reasoning", "temperature", "top_p")),
    "metadata": {},
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
}


@dataclass(frozen=True)
class ClientTool:
    name: str
    namespace: str | None
    custom: bool


@dataclass(frozen=True)
class ResponsesCall(Call):
    echoed: Mapping[str, orjson.Fragment]
    ignored: Ignored
    tools: Mapping[str, ClientTool]  # by the name that the model sees


def parse_responses(body: Fields, request_id: str) -> ResponsesCall:
    for name, advice in _REFUSED.items():
        if body.raw.get(name):
            raise RequestError(f"{name} is not supported: {advice}", field=name)
    if "message.output_text.logprobs" in body.items("include", str, MAX_PARTS):
        raise RequestError(f"include cannot have logprobs: {_REFUSED['top_logprobs']}", field="include")
    if isinstance(body.raw.get("input"), list):
        items = body.objects("input", MAX_MESSAGES)
    else:
        items = [Fields({"role": "user", "content": body.require("input", str)})]
    holders = [body, *(item for item in items if item.raw.get("type") == "additional_tools")]
    ignored = Ignored()
    tools = [each for holder in holders for each in _tools(holder, None, ignored)]
    instructions = body.get("instructions", str)
    turns = [{"role": "system", "content": instructions}] if instructions else []
    turns += [turn for item in items for turn in _turns(item)]
    if not turns:
        raise RequestError("input must not be empty", field="input")
    chat = Chat(
        join_turns(turns),
        tool_use=read_tool_use(body, [tool for tool, _ in tools], _shown_name),
        template_variables=template_variables(body, effort_variables(body.child("reasoning").get("effort", str))),
        messages_field="input",
    )
    ignored.check_not_required(chat.tool_use)
    constraint, applied = _constraint(body.child("text").child("format")), _as_applied(body, ignored)
    return ResponsesCall(
        agent_request(body, request_id, chat, constraint, "max_output_tokens", ignored),
        bool(body.get("stream", bool)),
        True,
        echoed={name: _echo(name, applied.get(name)) for name in _ECHOED},
        ignored=ignored,
        tools={tool.name: own for tool, own in tools},
    )


def _as_applied(body: Fields, ignored: Ignored) -> dict[str, Any]:
    """Returns the body without the tools and settings that have no effect, which a response must not repeat."""
    text, reasoning = body.child("text"), body.child("reasoning")
    ignored.setting(text, "verbosity", "it does not reach the chat template")
    for name in ("summary", "generate_summary"):
        ignored.setting(reasoning, name, "the reasoning comes whole, in its item's content")
    return body.raw | {
        "tools": _offered(body.raw.get("tools") or [], ("namespace", *_CLIENT_TOOLS)),
        "text": {"format": format} if (format := text.raw.get("format")) else None,
        "reasoning": {"effort": reasoning.raw.get("effort"), "summary": None} if reasoning.raw else None,
    }


def _offered(tools: list[dict[str, Any]], kinds: Sequence[str]) -> list[dict[str, Any]]:
    """`_tools` has checked the types."""
    return [
        tool | {"tools": _offered(tool.get("tools") or [], _CLIENT_TOOLS)} if tool["type"] == "namespace" else tool
        for tool in tools
        if tool["type"] in kinds
    ]


def _echo(name: str, value: Any) -> orjson.Fragment:
    try:
        text = orjson.dumps(_ECHOED[name] if value is None else value)
    except TypeError:
        raise RequestError(f"{name} is nested too deeply", field=name) from None
    if name == "metadata" and len(text) > _MAX_METADATA_BYTES:
        raise RequestError(f"metadata is too large: the limit is {_MAX_METADATA_BYTES >> 10} KiB", field=name)
    return orjson.Fragment(text)


def _tools(holder: Fields, namespace: str | None, ignored: Ignored) -> Iterator[tuple[Tool, ClientTool]]:
    """Those that OpenAI would run itself, such as web_search, are left out. Codex offers them unasked."""
    for fields in holder.objects("tools", MAX_TOOLS):
        kind = fields.require("type", str)
        if kind == "namespace" and namespace is None:
            yield from _tools(fields, fields.require("name", str), ignored)
        elif kind in _CLIENT_TOOLS:
            tool = read_tool(fields, "parameters")
            own = ClientTool(tool.name, namespace, kind == "custom")
            if own.custom:
                grammar = fields.child("format").get("definition", str)
                ignored.setting(fields.child("format"), "definition", "the model is shown it, but is not held to it")
                parts = (tool.description, grammar and f"The {CUSTOM_KEY} must follow this grammar:\n{grammar}")
                tool = Tool(tool.name, "\n".join(filter(None, parts)), _CUSTOM_SCHEMA)
            yield replace(tool, name=_qualified(namespace, tool.name)), own
        else:
            ignored.tool(fields)


def _qualified(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def _shown_name(fields: Fields) -> str:
    if fields.require("type", str) not in ("function", "custom", "function_call", "custom_tool_call"):
        raise wrong_type(fields, "function and custom tools")
    return _qualified(fields.get("namespace", str), fields.require("name", str))


def _turns(item: Fields) -> Iterator[Turn]:
    match kind := item.get("type", str) or ("item_reference" if item.raw.keys() == {"id"} else "message"):
        case "message":
            if (role := item.require("role", str)) not in _ROLES:
                field = item.path("role")
                raise RequestError(f"{field} must be one of {', '.join(_ROLES)}, not {role[:40]!r}", field=field)
            yield {"role": role, "content": read_text(item, "content", _TEXT_PARTS)}
        case "function_call" | "custom_tool_call":
            is_custom = kind == "custom_tool_call"
            arguments = {CUSTOM_KEY: item.require("input", str)} if is_custom else item.require("arguments", str)
            call = earlier_call(item.require("call_id", str), _shown_name(item), arguments)
            yield {"role": "assistant", "tool_calls": [call]}
        case "function_call_output" | "custom_tool_call_output":
            output = read_text(item, "output", _TEXT_PARTS)
            yield {"role": "tool", "tool_call_id": item.get("call_id", str) or "", "content": output}
        case "reasoning":
            parts = item.objects("content", MAX_PARTS) or item.objects("summary", MAX_PARTS)
            if text := "\n".join(part.require("text", str) for part in parts):
                yield {"role": "assistant", "reasoning_content": text}
        case "additional_tools":
            pass
        case "item_reference":
            raise RequestError(f"{item.path('id')} refers to an earlier item, but {_STATELESS}", field=item.path("id"))
        case _:
            raise wrong_type(item, "messages, reasoning, and the calls and outputs of function and custom tools")


def _constraint(format: Fields) -> Constraint | None:
    match format.get("type", str):
        case None | "text":
            return None
        case "json_object":
            return Constraint.json_object("text.format")
        case "json_schema":
            return Constraint.json_schema(format.require("schema", dict), format.path("schema"))
    raise wrong_type(format, "text, json_object and json_schema")
