"""A response of Anthropic's /v1/messages, streamed and whole."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import orjson

from splitfire.errors import RequestError
from splitfire.services.gateway.api.blocks import BlockRenderer, Kind
from splitfire.services.gateway.api.errors import anthropic_error
from splitfire.services.gateway.api.validation import Json
from splitfire.services.gateway.output import Usage
from splitfire.services.gateway.params import RequestParams
from splitfire.services.gateway.request import Request
from splitfire.v1.sampling_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_TOOL_CALLS

# The type of each kind of block's deltas, and the field that has their text.
_DELTAS = {
    Kind.TEXT: ("text_delta", "text"),
    Kind.REASONING: ("thinking_delta", "thinking"),
    Kind.CALL: ("input_json_delta", "partial_json"),
}


@dataclass(frozen=True)
class MessagesShape:
    """What a request wants in its response besides the text."""

    reports_cache: bool  # as at Anthropic: without cache_control, input_tokens is the whole prompt
    shows_reasoning: bool
    ignored: Mapping[str, Any]


class MessagesRenderer(BlockRenderer):
    def __init__(self, params: RequestParams, shape: MessagesShape, model: str) -> None:
        super().__init__(stream=params.stream, shows_reasoning=shape.shows_reasoning)
        self._request_id = params.id
        self._reports_cache = shape.reports_cache
        self._head = {"id": params.response_id, "type": "message", "role": "assistant", "model": model, **shape.ignored}

    def keep_alive(self) -> bytes:
        self.send("ping")
        return self._take_events()

    def whole(self, request: Request) -> Json:
        return {**self._head, "content": self.blocks, **self._ending(), "usage": self._usage(request.usage())}

    def failure_events(self, error: RequestError) -> bytes:
        self.send("error", error=anthropic_error(error, self._request_id)["error"], request_id=self._request_id)
        return self._take_events()

    def _begin(self, request: Request) -> None:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        self.send("message_start", message={**self._head, **empty, "usage": self._usage(request.usage())})

    def _open(self, kind: Kind) -> None:
        is_text = kind is Kind.TEXT
        self._start({"type": "text", "text": ""} if is_text else {"type": "thinking", "thinking": "", "signature": ""})

    def _open_call(self, call_id: str, name: str) -> None:
        self._start({"type": "tool_use", "id": call_id, "name": name, "input": {}})

    def _grow(self, kind: Kind, text: str) -> None:
        self._delta(*_DELTAS[kind], text)

    def _close(self, kind: Kind, text: str) -> None:
        block = self.blocks[-1]
        block[block["type"]] = text
        if kind is Kind.REASONING:
            # Clients drop a block that has no signature. Nothing checks it here.
            block["signature"] = self._request_id
            self._delta("signature_delta", "signature", self._request_id)
        self._stop()

    def _close_call(self, arguments: str, complete: bool) -> None:
        if complete:
            self.blocks[-1]["input"] = orjson.Fragment(arguments)
        self._stop()

    def _end(self, request: Request) -> None:
        self.send("message_delta", delta=self._ending(), usage=self._usage(request.usage()))
        self.send("message_stop")

    def _start(self, block: Json) -> None:
        self.send("content_block_start", index=len(self.blocks), content_block=block)
        self.blocks.append(block)

    def _delta(self, kind: str, field: str, text: str) -> None:
        self.send("content_block_delta", index=len(self.blocks) - 1, delta={"type": kind, field: text})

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
        cached_tokens = usage.cached_tokens if self._reports_cache else 0
        return {
            "input_tokens": usage.prompt_tokens - cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached_tokens,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }
