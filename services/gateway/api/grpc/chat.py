"""Reads the chat in a gRPC request: its messages, its tools and its template variables."""

from typing import Any

import orjson

from splitfire.chat.chat_format import Chat
from splitfire.chat.reasoning import effort_variables
from splitfire.chat.template import Message
from splitfire.chat.tools.calls import MAX_TOOLS, Tool, ToolUse
from splitfire.chat.tools.history import earlier_call
from splitfire.errors import RequestError
from splitfire.services.gateway.params import MAX_MESSAGES
from splitfire.services.gateway.sampling import check_count
from splitfire.v1 import gateway_pb2 as api

_CHOICES = {api.TOOL_CHOICE_UNSPECIFIED: "auto", api.TOOL_CHOICE_NONE: "none", api.TOOL_CHOICE_REQUIRED: "required"}
# These are parsed on the event loop.
_MAX_JSON_CHARS = 4 << 20
_MAX_EFFORT_CHARS = 64


def read_chat(request: api.GenerateRequest | api.TokenizeRequest, add_special_tokens: bool | None) -> Chat:
    check_count("messages", request.messages, MAX_MESSAGES)
    check_count("tools", request.tools, MAX_TOOLS)
    check_count("tool_calls", range(sum(len(message.tool_calls) for message in request.messages)), MAX_MESSAGES)
    calls = [call for message in request.messages for call in message.tool_calls]
    texts = (request.chat_template_kwargs, *(t.parameters for t in request.tools), *(c.arguments for c in calls))
    if sum(map(len, texts)) > _MAX_JSON_CHARS:
        message = f"the JSON in tools, tool_calls and chat_template_kwargs is over {_MAX_JSON_CHARS} characters"
        raise RequestError(message, field="tools")
    tools = [
        Tool(tool.name, tool.description, _object(tool.parameters, f"tools[{index}].parameters"), tool.strict)
        for index, tool in enumerate(request.tools)
    ]
    if len(effort := request.reasoning_effort) > _MAX_EFFORT_CHARS:
        raise RequestError(f"reasoning_effort has over {_MAX_EFFORT_CHARS} characters", field="reasoning_effort")
    choice = _CHOICES.get(request.tool_choice, str(request.tool_choice))
    parallel = request.parallel_tool_calls or not request.HasField("parallel_tool_calls")
    return Chat(
        list(map(_message, request.messages)),
        add_special_tokens,
        request.add_generation_prompt if request.HasField("add_generation_prompt") else None,
        ToolUse(tools, choice, request.allowed_tools or None, parallel),
        {**effort_variables(effort or None), **_object(request.chat_template_kwargs, "chat_template_kwargs")},
        request.continue_final_message,
    )


def _message(message: api.Message) -> Message:
    optional = {
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "reasoning_content": message.reasoning,
        "tool_calls": [earlier_call(call.id, call.name, call.arguments) for call in message.tool_calls],
    }
    return {"role": message.role, "content": message.content} | {key: value for key, value in optional.items() if value}


def _object(text: str, field: str) -> dict[str, Any]:
    try:
        value = orjson.loads(text or "{}")
    except orjson.JSONDecodeError as error:
        raise RequestError(f"{field} is not valid JSON: {error}", field=field) from None
    if not isinstance(value, dict):
        raise RequestError(f"{field} must be a JSON object", field=field)
    return value
