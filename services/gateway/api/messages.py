"""Anthropic's /v1/messages."""

from collections.abc import Iterator
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import orjson

from splitfire.chat.chat_format import Chat
from splitfire.chat.reasoning import thinking_variables
from splitfire.chat.tools.calls import MAX_TOOLS, ToolCall, ToolUse
from splitfire.chat.tools.history import earlier_call
from splitfire.errors import ContextExceeded, RequestError
from splitfire.grammar.constraints import Constraint
from splitfire.services.gateway.api.blocks import BlockRenderer, Json, Kind
from splitfire.services.gateway.api.chat import (
    Turn,
    join_turns,
    part_text,
    read_tool,
    template_variables,
    wrong_type,
)
from splitfire.services.gateway.api.fields import Fields
from splitfire.services.gateway.api.ignored import Ignored
from splitfire.services.gateway.api.parse import Call, agent_request
from splitfire.services.gateway.output import Usage
from splitfire.services.gateway.params import MAX_MESSAGES, MAX_PARTS
from splitfire.v1.sampling_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_TOOL_CALLS

ROUTE = "/v1/messages"

_CHOICES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
# Claude Code opens its system prompt with this line. It changes with each request, so no prefix would ever be cached.
_BILLING_LINE = "x-anthropic-billing-header:"
_ERROR_TYPES = {
    HTTPStatus.UNAUTHORIZED: "authentication_error",
    HTTPStatus.FORBIDDEN: "permission_error",
    HTTPStatus.NOT_FOUND: "not_found_error",
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: "request_too_large",
    HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_error",
    HTTPStatus.INTERNAL_SERVER_ERROR: "api_error",
    HTTPStatus.SERVICE_UNAVAILABLE: "overloaded_error",
    HTTPStatus.GATEWAY_TIMEOUT: "timeout_error",
}


@dataclass(frozen=True)
class MessagesCall(Call):
    reports_cache: bool  # as at Anthropic: without cache_control, input_tokens is the whole prompt
    ignored: Ignored


def parse_messages(body: Fields, request_id: str) -> MessagesCall:
    ignored = Ignored()
    chat = read_chat(body, ignored)
    stop_field = "stop" if body.raw.get("stop_sequences") is None else "stop_sequences"
    if stop_field != "stop":
        ignored.setting(body, "stop", "stop_sequences is set")
    ignored.setting(body.child("thinking"), "budget_tokens", "only max_tokens limits the thinking")
    ignored.setting(body.child("output_config"), "effort", "it does not reach the chat template")
    request = agent_request(body, request_id, chat, _constraint(body), "max_tokens", ignored, stop_field)
    if (constraint := request.constraint) and chat.continue_final_message:
        raise RequestError(f"with {constraint.field}, the last message cannot be the assistant's", field="messages")
    return MessagesCall(request, bool(body.get("stream", bool)), True, _has_cache_control(body), ignored)


def read_chat(body: Fields, ignored: Ignored | None = None) -> Chat:
    if body.raw.get("mcp_servers"):
        raise RequestError("mcp_servers is not supported: the client must run its tools", field="mcp_servers")
    body.require("messages", list)
    turns = [turn for message in body.objects("messages", MAX_MESSAGES) for turn in _turns(message)]
    if not turns:
        raise RequestError("messages must not be empty", field="messages")
    system = [part_text(block, ["text"]) for block in _blocks(body, "system")]
    system = [text.partition("\n")[2] if text.startswith(_BILLING_LINE) else text for text in system]
    turns = join_turns([*({"role": "system", "content": text} for text in system if text), *turns])
    thinks = body.child("thinking").get("type", str) not in (None, "disabled")
    return Chat(
        turns,
        tool_use=_tool_use(body, ignored or Ignored()),
        template_variables=template_variables(body, thinking_variables(thinks)),
        continue_final_message=turns[-1]["role"] == "assistant",
    )


def error_body(error: RequestError, status: HTTPStatus) -> Json:
    kind, message = _ERROR_TYPES.get(status, "invalid_request_error"), str(error)
    if isinstance(error, ContextExceeded):
        sizes = f"{error.tokens} tokens > {error.max_tokens} maximum. " if error.tokens else ""
        message = f"prompt is too long: {sizes}{message}"
    return {"type": "error", "error": {"type": kind, "message": message}}


def _blocks(fields: Fields, name: str) -> list[Fields]:
    if isinstance(text := fields.raw.get(name), str):
        return [Fields({"type": "text", "text": text})]
    return fields.objects(name, MAX_PARTS)


def _turns(message: Fields) -> Iterator[Turn]:
    """One for each block, the results first: they must follow their calls."""
    role, field = message.require("role", str), message.path("role")
    if role not in ("user", "assistant", "system"):
        raise RequestError(f"{field} must be user, assistant or system, not {role[:40]!r}", field=field)
    if message.raw.get("content") is None:
        message.require("content", str)
    for block in sorted(_blocks(message, "content"), key=lambda block: block.raw.get("type") != "tool_result"):
        match block.require("type", str):
            case "text":
                yield {"role": role, "content": block.require("text", str)}
            case "thinking":
                yield {"role": "assistant", "reasoning_content": block.require("thinking", str)}
            case "tool_use":
                call = earlier_call(block.require("id", str), block.require("name", str), block.require("input", dict))
                yield {"role": "assistant", "tool_calls": [call]}
            case "tool_result":
                text = "\n".join(map(_result_text, _blocks(block, "content")))
                text = f"Error: {text}" if block.get("is_error", bool) else text
                yield {"role": "tool", "tool_call_id": block.require("tool_use_id", str), "content": text}
            case "redacted_thinking":
                pass
            case _:
                raise wrong_type(block, "text, thinking, tool_use and tool_result blocks")


def _result_text(block: Fields) -> str:
    """Every tool is shown from the start, so a reference to one needs only its name."""
    return block.require("tool_name", str) if block.raw.get("type") == "tool_reference" else part_text(block, ["text"])


def _tool_use(body: Fields, ignored: Ignored) -> ToolUse:
    # Anthropic's own tools have a type and no schema. They run on its servers, or only its models know them.
    tools = []
    for tool in body.objects("tools", MAX_TOOLS):
        if tool.get("type", str) in (None, "custom"):
            tools.append(read_tool(tool, "input_schema"))
        else:
            ignored.tool(tool)
    choice = body.child("tool_choice")
    kind = choice.get("type", str) or "auto"
    if kind not in _CHOICES:
        raise wrong_type(choice, ", ".join(_CHOICES))
    only = [choice.require("name", str)] if kind == "tool" else None
    parallel = not only and not choice.get("disable_parallel_tool_use", bool)
    use = ToolUse(tools, _CHOICES[kind], only, parallel)
    ignored.check_not_required(use)
    return use


def _constraint(body: Fields) -> Constraint | None:
    """The second place is that of the beta."""
    for format in (body.child("output_config").child("format"), body.child("output_format")):
        if format.raw:
            if format.require("type", str) != "json_schema":
                raise wrong_type(format, "json_schema")
            return Constraint.json_schema(format.require("schema", dict), format.path("schema"))
    return None


def _has_cache_control(body: Fields) -> bool:
    lists = [body.raw.get("system"), body.raw.get("tools"), *(message["content"] for message in body.raw["messages"])]
    return any(item.get("cache_control") for items in ([body.raw], *lists) if isinstance(items, list) for item in items)


class MessagesRenderer(BlockRenderer):
    def __init__(self, call: MessagesCall, model: str) -> None:
        super().__init__(stream=call.stream)
        self._asked = call
        self._head: Json = {"id": f"msg_{call.request.id}", "type": "message", "role": "assistant", "model": model}
        self._head |= call.ignored.as_field()

    def whole(self, usage: Usage) -> Json:
        return {**self._head, "content": self.blocks, **self._ending(), "usage": self._usage(usage)}

    def failure_events(self, body: Json) -> bytes:
        self.send("error", error=body["error"])
        return self._take_events()

    def _begin(self, usage: Usage) -> None:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        self.send("message_start", message={**self._head, **empty, "usage": self._usage(usage)})

    def _open(self, kind: Kind) -> None:
        is_text = kind is Kind.TEXT
        self._start({"type": "text", "text": ""} if is_text else {"type": "thinking", "thinking": "", "signature": ""})

    def _grow(self, kind: Kind, text: str) -> None:
        name = self.blocks[-1]["type"]
        self._delta(f"{name}_delta", **{name: text})

    def _close(self, kind: Kind, text: str) -> None:
        block = self.blocks[-1]
        block[block["type"]] = text
        if kind is Kind.REASONING:
            # Clients drop a block that has no signature. Nothing checks it here.
            block["signature"] = self._asked.request.id
            self._delta("signature_delta", signature=block["signature"])
        self._stop()

    def _call(self, call: ToolCall) -> None:
        self._start({"type": "tool_use", "id": call.id, "name": call.name, "input": {}})
        self.blocks[-1]["input"] = orjson.Fragment(call.arguments)
        self._delta("input_json_delta", partial_json=call.arguments)
        self._stop()

    def _keep_alive(self) -> None:
        self.send("ping")

    def _end(self, usage: Usage) -> None:
        self.send("message_delta", delta=self._ending(), usage=self._usage(usage))
        self.send("message_stop")

    def _start(self, block: Json) -> None:
        self.send("content_block_start", index=len(self.blocks), content_block=block)
        self.blocks.append(block)

    def _delta(self, kind: str, **fields: Any) -> None:
        self.send("content_block_delta", index=len(self.blocks) - 1, delta={"type": kind, **fields})

    def _stop(self) -> None:
        self.send("content_block_stop", index=len(self.blocks) - 1)

    def _ending(self) -> Json:
        if self.finish_reason == FINISH_REASON_TOOL_CALLS:
            reason = "tool_use"
        elif self.finish_reason == FINISH_REASON_LENGTH:
            reason = "model_context_window_exceeded" if self.context_full else "max_tokens"
        else:
            reason = "stop_sequence" if self.stop_string else "end_turn"
        return {"stop_reason": reason, "stop_sequence": self.stop_string if reason == "stop_sequence" else None}

    def _usage(self, usage: Usage) -> Json:
        cached_tokens = usage.cached_tokens if self._asked.reports_cache else 0
        return {
            "input_tokens": usage.prompt_tokens - cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached_tokens,
            "output_tokens": usage.completion_tokens,
        }
