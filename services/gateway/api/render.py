"""OpenAI's two shapes of response, streamed and whole."""

import time
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, ClassVar

from orjson import dumps

from splitfire.chat.tools.calls import ToolCall
from splitfire.services.gateway.api.gathered import JsonArray
from splitfire.services.gateway.output import CompletionOutput, Echoed, Usage
from splitfire.tokenizer.tokenizer import Pieces
from splitfire.v1.sampling_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, FINISH_REASON_TOOL_CALLS
from splitfire.v1.worker_pb2 import TokenScores

_REASONS = {FINISH_REASON_STOP: "stop", FINISH_REASON_LENGTH: "length", FINISH_REASON_TOOL_CALLS: "tool_calls"}
_MIN_LOGPROB = -9999.0  # JSON has no infinity; this is what OpenAI sends

Json = dict[str, Any]


class Renderer(ABC):
    """For one response."""

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]
    # The text's place in a streamed choice, and what the event before a choice's first token has there, if any.
    TEXT: ClassVar[bytes]
    OPENING: ClassVar[bytes | None] = None

    def __init__(
        self,
        request_id: str,
        model: str,
        pieces: Pieces,
        *,
        logprobs: bool,
        include_usage: bool,
        continuous_usage: bool,
    ) -> None:
        self._pieces = pieces
        self._wants_logprobs = logprobs
        self._include_usage = include_usage
        self._continuous_usage = continuous_usage
        self._prompt_tokens = self._sent_tokens = 0
        self._head = {"id": self.ID_PREFIX + request_id, "created": int(time.time()), "model": model}
        # All of an event that never changes is built once.
        no_usage = {"usage": None} if include_usage and not continuous_usage else {}
        envelope = {**self._head, "object": self.CHUNK_OBJECT, **no_usage}
        opening = b"data: " + dumps(envelope)[:-1].replace(b"%", b"%%") + b',"choices":[{"index":%d,'
        self._event = opening + self.TEXT + b',"logprobs":%b,"finish_reason":%b}]}\n\n'
        self._parts_event = opening + b'"delta":%b,"logprobs":%b,"finish_reason":%b}]}\n\n'
        self._opening_event = self.OPENING and opening + self.OPENING + b',"logprobs":null,"finish_reason":null}]}\n\n'
        self._opened: set[int] = set()
        self._sent_calls: Counter[int] = Counter()
        self._texts: dict[int, bytearray] = defaultdict(bytearray)
        self._thoughts: dict[int, bytearray] = defaultdict(bytearray)
        self._calls: dict[int, list[ToolCall]] = defaultdict(list)
        self._logprobs_of_choice: dict[int, dict[str, JsonArray]] = defaultdict(lambda: defaultdict(JsonArray))
        self._reasons: dict[int, str] = {}

    def first_events(self, usage: Usage) -> bytes:
        self._prompt_tokens = usage.prompt_tokens
        return b""

    def events(self, outputs: Sequence[CompletionOutput]) -> bytes:
        """One event for each token, even one with no text: clients time and count them."""
        events = []
        for output in outputs:
            if self._opening_event and output.choice not in self._opened:
                self._opened.add(output.choice)
                events.append(self._opening_event % output.choice)
                if self._continuous_usage:
                    events[-1] = self._with_usage(events[-1])
            logprobs = dumps(self._logprobs(output)) if self._wants_logprobs else b"null"
            reason = dumps(_REASONS[output.finish_reason]) if output.finish_reason else b"null"
            if output.reasoning or output.tool_calls:
                events.append(self._parts_event % (output.choice, dumps(self._parts(output)), logprobs, reason))
            else:
                events.append(self._event % (output.choice, dumps(output.text), logprobs, reason))
            if self._continuous_usage:
                self._sent_tokens += output.token_id is not None
                events[-1] = self._with_usage(events[-1])
        return b"".join(events)

    def last_events(self, usage: Usage) -> bytes:
        done = b"data: [DONE]\n\n"
        if not self._include_usage:
            return done
        chunk = {**self._head, "object": self.CHUNK_OBJECT, "choices": [], "usage": _usage(usage)}
        return b"data: %b\n\n%b" % (dumps(chunk), done)

    def failure_events(self, body: Json) -> bytes:
        """The stream then lacks its [DONE]."""
        return b"data: %b\n\n" % dumps(body)

    def gather(self, outputs: Sequence[CompletionOutput]) -> None:
        """Adds to `whole`, so that the work is spread over the reply's time."""
        for output in outputs:
            self._texts[output.choice] += output.text.encode()
            if output.reasoning or output.tool_calls:
                self._thoughts[output.choice] += output.reasoning.encode()
                self._calls[output.choice] += output.tool_calls
            if self._wants_logprobs:
                columns = self._logprobs_of_choice[output.choice]
                for name, values in self._logprobs(output).items():
                    columns[name].extend(values)
            if output.finish_reason:
                self._reasons[output.choice] = _REASONS[output.finish_reason]

    def whole(self, usage: Usage) -> Json:
        choices = [
            {
                "index": choice,
                **self._whole_text(choice, self._texts[choice].decode()),
                "logprobs": {name: column.value() for name, column in self._logprobs_of_choice[choice].items()} or None,
                "finish_reason": reason,
            }
            for choice, reason in sorted(self._reasons.items())
        ]
        return {**self._head, "object": self.OBJECT, "choices": choices, "usage": _usage(usage)}

    def _with_usage(self, event: bytes) -> bytes:
        usage = dumps(_token_counts(self._prompt_tokens, self._sent_tokens))
        return b'%b,"usage":%b}\n\n' % (event.removesuffix(b"}\n\n"), usage)

    def _parts(self, output: CompletionOutput) -> Json:
        """A streamed piece of a chat that is more than text."""
        calls = enumerate(output.tool_calls, self._sent_calls[output.choice])
        new = [{"index": index, **_tool_call(call)} for index, call in calls]
        self._sent_calls[output.choice] += len(new)
        return ({"content": output.text} if output.text else {}) | _beside_text(output.reasoning, new)

    @abstractmethod
    def _whole_text(self, choice: int, text: str) -> Json: ...

    @abstractmethod
    def _logprobs(self, output: CompletionOutput) -> dict[str, list[Any]]:
        """Arrays with an item for each of the delta's tokens."""

    def _label(self, token_id: int) -> str:
        """Parts of characters are spelled out, so that they stay distinct as keys."""
        piece = self._pieces[token_id]
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


class CompletionRenderer(Renderer):
    ID_PREFIX = "cmpl-"
    OBJECT = CHUNK_OBJECT = "text_completion"
    TEXT = b'"text":%b'

    def _whole_text(self, choice: int, text: str) -> Json:
        return {"text": text}

    def _logprobs(self, output: CompletionOutput) -> dict[str, list[Any]]:
        tokens = (
            output.echoed if output.token_id is None else [Echoed(output.token_id, output.text_offset, output.scores)]
        )
        return {
            "tokens": [self._label(token.token_id) for token in tokens],
            "token_logprobs": [_finite(token.scores.logprob) if token.scores else None for token in tokens],
            "top_logprobs": [self._top(token.token_id, token.scores) if token.scores else None for token in tokens],
            "text_offset": [token.text_offset for token in tokens],
        }

    def _top(self, token_id: int, scores: TokenScores) -> dict[str, float]:
        top: dict[str, float] = {}
        for top_id, logprob in zip(scores.top_token_ids, scores.top_logprobs, strict=True):
            top.setdefault(self._label(top_id), _finite(logprob))
        top[self._label(token_id)] = _finite(scores.logprob)  # this shape always lists the chosen token
        return top


class ChatRenderer(Renderer):
    ID_PREFIX = "chatcmpl-"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"
    # The openai client counts the log-probabilities in a choice's first event twice, so that one carries none.
    OPENING = b'"delta":{"role":"assistant","content":""}'
    TEXT = b'"delta":{"content":%b}'

    def _whole_text(self, choice: int, text: str) -> Json:
        calls = list(map(_tool_call, self._calls[choice]))
        message = {"role": "assistant", "content": None if calls and not text else text, "refusal": None}
        return {"message": message | _beside_text(self._thoughts[choice].decode(), calls)}

    def _logprobs(self, output: CompletionOutput) -> dict[str, list[Any]]:
        if output.token_id is None or output.scores is None:
            return {"content": []}
        top = list(map(self._entry, output.scores.top_token_ids, output.scores.top_logprobs))
        return {"content": [{**self._entry(output.token_id, output.scores.logprob), "top_logprobs": top}]}

    def _entry(self, token_id: int, logprob: float) -> Json:
        return {"token": self._label(token_id), "logprob": _finite(logprob), "bytes": list(self._pieces[token_id])}


def _beside_text(reasoning: str, calls: list[Json]) -> Json:
    """Clients are split over the name of the reasoning."""
    fields = {"reasoning_content": reasoning, "reasoning": reasoning, "tool_calls": calls}
    return {name: value for name, value in fields.items() if value}


def _tool_call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _finite(logprob: float) -> float:
    return max(_MIN_LOGPROB, logprob)


def _token_counts(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def _usage(usage: Usage) -> Json:
    details = {"cached_tokens": usage.cached_tokens}
    return _token_counts(usage.prompt_tokens, usage.completion_tokens) | {"prompt_tokens_details": details}
