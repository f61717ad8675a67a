"""The responses of Completions and Chat Completions, streamed and whole."""

import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from orjson import dumps

from splitfire.chat.tools.calls import ToolCall, ToolCallDelta
from splitfire.errors import RequestError
from splitfire.services.gateway.api.errors import openai_error
from splitfire.services.gateway.api.gathered import JsonArray
from splitfire.services.gateway.api.logprobs import LogprobWriter, finite
from splitfire.services.gateway.api.validation import Json
from splitfire.services.gateway.output import CompletionOutput, Echoed, Usage
from splitfire.services.gateway.params import RequestParams
from splitfire.services.gateway.request import Request
from splitfire.tokenizer.tokenizer import Pieces
from splitfire.v1.sampling_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, FINISH_REASON_TOOL_CALLS
from splitfire.v1.worker_pb2 import TokenScores

_REASONS = {FINISH_REASON_STOP: "stop", FINISH_REASON_LENGTH: "length", FINISH_REASON_TOOL_CALLS: "tool_calls"}


@dataclass(frozen=True)
class Shape:
    """What a request wants in its response besides the text."""

    logprobs: int | None = None  # how many alternatives each token lists
    prompt_logprobs: int | None = None
    include_usage: bool = False
    continuous_usage: bool = False
    token_ids: bool = False
    prompt_token_ids: bool = False
    prompt_text: bool = False
    ids_as_labels: bool = False
    reasoning: bool = True
    prefix: str = ""  # the text that opens each choice of a chat
    ignored: Mapping[str, Any] = field(default_factory=dict)


@dataclass(slots=True)
class _Choice:
    """One choice of an unstreamed response, so far."""

    text: bytearray = field(default_factory=bytearray)
    reasoning: bytearray = field(default_factory=bytearray)
    calls: list[ToolCall] = field(default_factory=list)
    logprobs: dict[str, JsonArray] = field(default_factory=lambda: defaultdict(JsonArray))
    prompt_logprobs: JsonArray = field(default_factory=JsonArray)
    token_ids: JsonArray = field(default_factory=JsonArray)
    ending: Json = field(default_factory=dict)


class ChoiceRenderer(ABC):
    """Renders one response that has a list of choices."""

    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]
    TEXT: ClassVar[bytes]  # the text's place in a streamed choice
    # From `start` on, when the model's version is known.
    _pieces: Pieces
    _writer: LogprobWriter

    def __init__(self, params: RequestParams, shape: Shape, model: str) -> None:
        self._shape = shape
        self._echo = params.echo
        self._n = params.sampling.n or 1
        self._stop_token_ids = frozenset(params.sampling.stop_token_ids)
        self._head: Json = {"id": params.response_id, "created": int(time.time()), "model": model}
        self._prompts: Sequence[Sequence[int]] = ()
        self._prompt_tokens = self._sent_tokens = 0
        self._envelope = b""  # an event up to its list of choices
        self._first_fields: Json = {}  # what only the first event has
        self._opened: set[int] = set()
        # For each choice that has begun, the bytes around the text in the event of a token that is only text.
        self._text_events: dict[int, tuple[bytes, bytes]] = {}
        self._choices: dict[int, _Choice] = defaultdict(_Choice)

    def start(self, request: Request) -> bytes:
        self._pieces = request.model.tokenizer.pieces
        self._writer = LogprobWriter(self._pieces, self._shape.logprobs, ids_as_labels=self._shape.ids_as_labels)
        self._head["system_fingerprint"] = request.fingerprint
        self._prompts = request.prompt_token_ids
        self._prompt_tokens = sum(map(len, self._prompts))
        self._first_fields = self._response_fields()
        no_usage = {"usage": None} if self._shape.include_usage and not self._shape.continuous_usage else {}
        self._envelope = b'data: %b,"choices":[' % dumps({**self._head, "object": self.CHUNK_OBJECT, **no_usage})[:-1]
        return b""

    def events(self, outputs: Sequence[CompletionOutput]) -> bytes:
        """Returns one event for each token, even one with no text: clients time and count them."""
        if len(outputs) != 1:
            return b"".join([self.events((output,)) for output in outputs])
        output = outputs[0]
        event = self._text_events.get(output.choice)
        if event and not (output.finish_reason or output.reasoning or output.tool_call_deltas):
            return dumps(output.text).join(event)
        return self._any_events(output)

    def text_event(self, choice: int) -> tuple[bytes, bytes] | None:
        return self._text_events.get(choice)

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    def last_events(self, request: Request) -> bytes:
        done = b"data: [DONE]\n\n"
        if not self._shape.include_usage:
            return done
        chunk = {**self._head, "object": self.CHUNK_OBJECT, "choices": [], "usage": _usage(request.usage())}
        return b"data: %b\n\n%b" % (dumps(chunk | {"system_fingerprint": request.fingerprint}), done)

    def failure_events(self, error: RequestError) -> bytes:
        """The stream then lacks its [DONE]."""
        return b"data: %b\n\n" % dumps(openai_error(error))

    def gather(self, outputs: Sequence[CompletionOutput]) -> None:
        shape = self._shape
        for output in outputs:
            choice = self._choices[output.choice]
            choice.text += output.text.encode()
            if output.reasoning or output.tool_calls:
                choice.reasoning += output.reasoning.encode()
                choice.calls += output.tool_calls
            if shape.logprobs is not None:
                for name, values in self._logprobs(output).items():
                    choice.logprobs[name].extend(values)
            if output.echoed and shape.prompt_logprobs is not None:
                choice.prompt_logprobs.extend(self._prompt_logprobs(output))
            if shape.token_ids and output.token_id is not None:
                choice.token_ids.extend([output.token_id])
            if output.finish_reason:
                choice.ending = self._ending(output)

    def whole(self, request: Request) -> Json:
        choices = [
            {
                "index": index,
                **self._whole_choice(index, choice),
                "logprobs": {name: column.value() for name, column in choice.logprobs.items()} or None,
                **choice.ending,
                "token_ids": choice.token_ids.value() if self._shape.token_ids else None,
            }
            for index, choice in sorted(self._choices.items())
        ]
        head = self._head | {"object": self.OBJECT, "system_fingerprint": request.fingerprint}
        return head | {"choices": choices, "usage": _usage(request.usage())} | self._first_fields

    def _any_events(self, output: CompletionOutput) -> bytes:
        shape, opening, is_first = self._shape, b"", output.choice not in self._opened
        if is_first:
            self._opened.add(output.choice)
            opening = self._open(output.choice)
            scored = shape.logprobs is not None or shape.prompt_logprobs is not None
            if not (scored or shape.token_ids or shape.continuous_usage):
                choice = b'{"index":%d,%b,"logprobs":null,"finish_reason":null}' % (output.choice, self.TEXT)
                before, after = choice.split(b"%b")
                self._text_events[output.choice] = (self._envelope + before, after + b"]}\n\n")
        fields = self._streamed_choice(output, is_first)
        if shape.logprobs is not None:
            fields["logprobs"] = self._logprobs(output)
        if output.echoed and shape.prompt_logprobs is not None:
            fields["prompt_logprobs"] = self._prompt_logprobs(output)
        if shape.token_ids:
            fields["token_ids"] = [] if output.token_id is None else [output.token_id]
        if output.finish_reason:
            fields |= self._ending(output)
        self._sent_tokens += output.token_id is not None
        return opening + self._event(output.choice, fields)

    def _event(self, index: int, fields: Json) -> bytes:
        beside, self._first_fields = self._first_fields, {}
        if self._shape.continuous_usage:
            beside["usage"] = _token_counts(self._prompt_tokens, self._sent_tokens)
        fields.setdefault("logprobs", None)
        fields.setdefault("finish_reason", None)
        choice = dumps({"index": index, **fields})
        return b"%b%b]%b\n\n" % (self._envelope, choice, b"," + dumps(beside)[1:] if beside else b"}")

    def _ending(self, output: CompletionOutput) -> Json:
        """vLLM's `stop_reason` is the request's own stop string or token that ended the choice."""
        stop_reason = output.stop_string or output.stop_token_among(self._stop_token_ids)
        return {"finish_reason": _REASONS[output.finish_reason], "stop_reason": stop_reason}

    def _about_prompt(self, choice: _Choice) -> Json:
        """Returns vLLM's fields of a whole response, which its clients read without asking whether they are there."""
        scores = None if self._shape.prompt_logprobs is None else choice.prompt_logprobs.value()
        return {"prompt_logprobs": scores, "prompt_token_ids": None}

    def _prompt_logprobs(self, output: CompletionOutput) -> list[Json | None]:
        return [self._ranked(token.token_id, token.scores) if token.scores else None for token in output.echoed]

    def _ranked(self, token_id: int, scores: TokenScores) -> Json:
        """Returns one position of vLLM's `prompt_logprobs`. A token that is not among the listed ones has no rank."""
        top = zip(scores.top_token_ids[: self._shape.prompt_logprobs], scores.top_logprobs, strict=False)
        ranked: dict[int, tuple[float, int | None]] = {token_id: (scores.logprob, None)}
        ranked |= {top_id: (logprob, rank) for rank, (top_id, logprob) in enumerate(top, 1)}
        return {
            str(each): {"logprob": finite(logprob), "rank": rank, "decoded_token": self._writer.label(each)}
            for each, (logprob, rank) in ranked.items()
        }

    def _response_fields(self) -> Json:
        """Returns what the response has beside its choices, and a stream has in its first event."""
        return dict(self._shape.ignored)

    def _open(self, index: int) -> bytes:
        """Returns the event before a choice's first token, if there is one."""
        return b""

    @abstractmethod
    def _streamed_choice(self, output: CompletionOutput, is_first: bool) -> Json: ...

    @abstractmethod
    def _whole_choice(self, index: int, choice: _Choice) -> Json: ...

    @abstractmethod
    def _logprobs(self, output: CompletionOutput) -> dict[str, list[Any]]:
        """Returns arrays with an item for each of the output's tokens."""


class CompletionRenderer(ChoiceRenderer):
    OBJECT = CHUNK_OBJECT = "text_completion"
    TEXT = b'"text":%b'

    def _streamed_choice(self, output: CompletionOutput, is_first: bool) -> Json:
        return {"text": output.text, **(self._prompt_of(output.choice) if is_first else {})}

    def _whole_choice(self, index: int, choice: _Choice) -> Json:
        return {"text": choice.text.decode(), **self._about_prompt(choice), **self._prompt_of(index)}

    def _prompt_of(self, index: int) -> Json:
        return {"prompt_token_ids": _ids(self._prompts[index // self._n])} if self._shape.prompt_token_ids else {}

    def _logprobs(self, output: CompletionOutput) -> dict[str, list[Any]]:
        tokens = output.echoed if self._echo else ()
        if output.token_id is not None:
            tokens = [Echoed(output.token_id, output.text_offset, output.scores)]
        return {
            "tokens": [self._writer.label(token.token_id) for token in tokens],
            "token_logprobs": [finite(token.scores.logprob) if token.scores else None for token in tokens],
            "top_logprobs": [self._top(token.token_id, token.scores) if token.scores else None for token in tokens],
            "text_offset": [token.text_offset for token in tokens],
        }

    def _top(self, token_id: int, scores: TokenScores) -> dict[str, float]:
        top: dict[str, float] = {}
        for top_id, logprob in zip(scores.top_token_ids[: self._shape.logprobs], scores.top_logprobs, strict=False):
            top.setdefault(self._writer.label(top_id), finite(logprob))
        top[self._writer.label(token_id)] = finite(scores.logprob)  # this shape always lists the chosen token
        return top


class ChatRenderer(ChoiceRenderer):
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"
    TEXT = b'"delta":{"content":%b}'

    def whole(self, request: Request) -> Json:
        return super().whole(request) | self._about_prompt(self._choices[0]) | self._first_fields

    def _response_fields(self) -> Json:
        fields = super()._response_fields()
        if self._shape.prompt_token_ids:
            fields["prompt_token_ids"] = _ids(self._prompts[0])
        if self._shape.prompt_text:
            fields["prompt_text"] = b"".join(map(self._pieces.__getitem__, self._prompts[0])).decode(errors="replace")
        return fields

    def _open(self, index: int) -> bytes:
        # The openai client counts the log-probabilities in a choice's first event twice, so that one carries none.
        return self._event(index, {"delta": {"role": "assistant", "content": self._shape.prefix}})

    def _streamed_choice(self, output: CompletionOutput, is_first: bool) -> Json:
        beside = self._beside_text(output.reasoning, list(map(_call_piece, output.tool_call_deltas)))
        return {"delta": ({"content": output.text} if output.text or not beside else {}) | beside}

    def _whole_choice(self, index: int, choice: _Choice) -> Json:
        text, calls = self._shape.prefix + choice.text.decode(), list(map(_whole_call, choice.calls))
        message = {"role": "assistant", "content": None if calls and not text else text, "refusal": None}
        return {"message": message | self._beside_text(choice.reasoning.decode(), calls)}

    def _beside_text(self, reasoning: str, calls: list[Json]) -> Json:
        """Clients are split over the name of the reasoning."""
        reasoning = reasoning if self._shape.reasoning else ""
        fields = {"reasoning_content": reasoning, "reasoning": reasoning, "tool_calls": calls}
        return {name: value for name, value in fields.items() if value}

    def _logprobs(self, output: CompletionOutput) -> dict[str, list[Any]]:
        if output.token_id is None or (scores := output.scores) is None:
            return {"content": []}
        return {"content": [self._writer.entry(output.token_id, scores)]}


def _ids(token_ids: Sequence[int]) -> list[Any]:
    array = JsonArray()
    array.extend(list(token_ids))
    return array.value()


def _whole_call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _call_piece(piece: ToolCallDelta) -> Json:
    """Clients append every string that they are sent, so only a call's first piece has its id and its name."""
    if piece.first:
        return {"index": piece.index, **_whole_call(ToolCall(piece.id, piece.name, piece.arguments))}
    return {"index": piece.index, "function": {"arguments": piece.arguments}}


def _token_counts(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def _usage(usage: Usage) -> Json:
    return _token_counts(usage.prompt_tokens, usage.completion_tokens) | {
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
