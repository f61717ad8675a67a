"""A response of OpenAI's /v1/responses, streamed and whole."""

import itertools
import json
import secrets
import time
from typing import Any

from splitfire.chat.tools.calls import ToolCall
from splitfire.services.gateway.api.blocks import BlockRenderer, Json, Kind
from splitfire.services.gateway.api.responses import CUSTOM_KEY, ResponsesCall
from splitfire.services.gateway.output import Usage
from splitfire.v1.sampling_pb2 import FINISH_REASON_LENGTH

# By the type of the error. Clients retry a server_error.
_FAILURE_CODES = {"invalid_request_error": "invalid_prompt", "rate_limit_error": "rate_limit_exceeded"}


class ResponsesRenderer(BlockRenderer):
    def __init__(self, call: ResponsesCall, model: str) -> None:
        super().__init__(stream=call.stream)
        self._tools = call.tools
        self._numbers = itertools.count()
        self._unfinished: Json = {
            "id": f"resp_{call.request.id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            **call.echoed,
            **call.ignored.as_field(),
            **dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage")),
            "store": False,
            "truncation": "disabled",
            "status": "in_progress",
            "output": [],
        }

    def send(self, kind: str, **fields: Any) -> None:
        super().send(f"response.{kind}", sequence_number=next(self._numbers), **fields)

    def whole(self, usage: Usage) -> Json:
        status = self._status()
        return self._unfinished | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": self.blocks,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }

    def failure_events(self, body: Json) -> bytes:
        """Codex looks for the first event. The openai client raises only at the `error` key of the second."""
        error = body["error"]
        cause = {"code": _FAILURE_CODES.get(error["type"], "server_error"), "message": error["message"]}
        self.send("failed", response=self._unfinished | {"status": "failed", "error": cause})
        super().send("error", sequence_number=next(self._numbers), **cause, param=error["param"], error=error)
        return self._take_events()

    def _begin(self, usage: Usage) -> None:
        self.send("created", response=self._unfinished)
        self._keep_alive()

    def _open(self, kind: Kind) -> None:
        if kind is Kind.TEXT:
            self._add_item("msg", type="message", role="assistant", content=[])
        else:
            self._add_item("rs", type="reasoning", summary=[], content=[])
        self._in_item("content_part.added", content_index=0, part=_part(kind, ""))

    def _grow(self, kind: Kind, text: str) -> None:
        self._in_text(kind, "delta", delta=text)

    def _close(self, kind: Kind, text: str) -> None:
        self._in_text(kind, "done", text=text)
        self._in_item("content_part.done", content_index=0, part=_part(kind, text))
        self._finish_item(content=[_part(kind, text)], status=self._status())

    def _call(self, call: ToolCall) -> None:
        tool = self._tools[call.name]
        names = {"call_id": call.id, "name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
        prefix, kind, key, text = "fc", "function_call", "arguments", call.arguments
        if tool.custom:
            given = json.loads(text).get(CUSTOM_KEY)
            prefix, kind, key, text = "ctc", "custom_tool_call", "input", given if isinstance(given, str) else text
        self._add_item(prefix, type=kind, **names, **{key: ""})
        self._in_item(f"{kind}_{key}.delta", delta=text)
        self._in_item(f"{kind}_{key}.done", name=tool.name, **{key: text})
        self._finish_item(status="completed", **{key: text})

    def _keep_alive(self) -> None:
        self.send("in_progress", response=self._unfinished)

    def _end(self, usage: Usage) -> None:
        self.send(self._status(), response=self.whole(usage))

    def _status(self) -> str:
        return "incomplete" if self.finish_reason == FINISH_REASON_LENGTH else "completed"

    def _add_item(self, id_prefix: str, **fields: Any) -> None:
        item = {"id": f"{id_prefix}_{secrets.token_hex(12)}", "status": "in_progress", **fields}
        self.send("output_item.added", output_index=len(self.blocks), item=item)
        self.blocks.append(item)

    def _finish_item(self, **fields: Any) -> None:
        self.blocks[-1] |= fields
        self.send("output_item.done", output_index=len(self.blocks) - 1, item=self.blocks[-1])

    def _in_item(self, kind: str, **fields: Any) -> None:
        self.send(kind, item_id=self.blocks[-1]["id"], output_index=len(self.blocks) - 1, **fields)

    def _in_text(self, kind: Kind, stage: str, **fields: Any) -> None:
        if kind is Kind.TEXT:
            self._in_item(f"output_text.{stage}", content_index=0, logprobs=[], **fields)
        else:
            self._in_item(f"reasoning_text.{stage}", content_index=0, **fields)


def _part(kind: Kind, text: str) -> Json:
    if kind is Kind.TEXT:
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
    return {"type": "reasoning_text", "text": text}
