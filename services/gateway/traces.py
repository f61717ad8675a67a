"""The spans and the latencies of one request. Nothing here runs for each token."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import structlog

from splitfire.chat.chat_format import Chat
from splitfire.errors import Code, RequestError
from splitfire.services.gateway.output import Usage
from splitfire.services.gateway.params import RequestParams
from splitfire.telemetry import histograms, tracing
from splitfire.telemetry.tracing import NO_SPAN, Span, Value
from splitfire.v1.sampling_pb2 import FinishReason

log = structlog.get_logger()

_CHAT, _COMPLETION = "chat", "text_completion"
# Stop strings are left out, as a part of the prompt.
_SAMPLING_ATTRIBUTES = {
    name: f"gen_ai.request.{name}"
    for name in ("max_tokens", "temperature", "top_p", "top_k", "seed", "frequency_penalty", "presence_penalty")
} | {"n": "gen_ai.request.choice.count"}


def log_failure(error: RequestError) -> None:
    """Without its message, which may quote the request. Overload is summed up elsewhere: refusing must be cheap."""
    if error.code != Code.RESOURCE_EXHAUSTED:
        log.info("request failed", code=error.code.name, field=error.field)


def declare_series(model: str) -> None:
    """A series that appears with its first count gives Prometheus no rate for it."""
    for histogram in histograms.ALL:
        for operation in (_CHAT, _COMPLETION):
            histogram.series_for(_labels(operation, model))


def _labels(operation: str, model: str) -> dict[str, str]:
    return {"gen_ai.operation.name": operation, "gen_ai.provider.name": "splitfire", "gen_ai.request.model": model}


class RequestTrace:
    def __init__(self, request: RequestParams, model: str) -> None:
        operation = _CHAT if any(isinstance(prompt, Chat) for prompt in request.prompts[:1]) else _COMPLETION
        self.started_s = time.monotonic()
        self._labels = _labels(operation, model)
        self._replies: list[ReplyTrace] = []
        attributes: dict[str, Value] = {
            _SAMPLING_ATTRIBUTES[field.name]: value
            for field, value in request.sampling.ListFields()
            if field.name in _SAMPLING_ATTRIBUTES
        }
        attributes |= {**self._labels, "gen_ai.response.model": model, "splitfire.request_id": request.id}
        self.span = tracing.current().child(f"{operation} {model}", attributes)

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            with self.span.active():
                yield
        except BaseException as error:
            self._end(tracing.error_type(error))
            raise
        self._end(None)

    def new_reply(self) -> "ReplyTrace":
        self._replies.append(reply := ReplyTrace(self.span, len(self._replies)))
        return reply

    def note_usage(self, usage: Usage) -> None:
        self.span.set(
            {
                "gen_ai.usage.input_tokens": usage.prompt_tokens,
                "gen_ai.usage.output_tokens": usage.completion_tokens,
                "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
            }
        )

    def _end(self, error_type: str | None) -> None:
        replies, labels = self._replies, self._labels
        if reasons := [reply.finish_reason for reply in replies if reply.finish_reason]:
            self.span.set({"gen_ai.response.finish_reasons": reasons})
        if replies and len(reasons) == len(replies):  # a client may hang up as soon as it has the last token
            error_type = None
        if firsts_s := [reply.first_token_s - self.started_s for reply in replies if reply.first_token_s]:
            self.span.set({"gen_ai.response.time_to_first_chunk": min(firsts_s)})
        self.span.end(error_type)
        duration_s = time.monotonic() - self.started_s
        if error_type:
            histograms.DURATION.observe(duration_s, labels | {"error.type": error_type})
            return
        histograms.DURATION.observe(duration_s, labels)
        if firsts_s:
            histograms.FIRST_TOKEN.observe(min(firsts_s), labels)
        if paces_s := [reply.per_token_s for reply in replies if reply.per_token_s is not None]:
            histograms.PER_TOKEN.observe(sum(paces_s) / len(paces_s), labels)


class ReplyTrace:
    """A span for each place where the reply is, and one for each pause that a lost worker causes."""

    def __init__(self, request: Span, choice: int) -> None:
        self.first_token_s: float | None = None
        self.per_token_s: float | None = None
        self.finish_reason = ""
        self.trace_id = request.trace_id
        self.place = NO_SPAN
        self._request = request
        self._choice = {"splitfire.choice": choice}
        self._waiting = False
        self._failover: Span | None = None

    def wait(self) -> None:
        if not self._waiting:
            self.place.end()
            self.place, self._waiting = self._request.child("queue", self._choice), True

    def send(self, role: str, address: str) -> None:
        self.place.end()
        attributes: dict[str, Value] = {**self._choice, "splitfire.worker": address}
        self.place, self._waiting = self._request.child(f"run on {role}", attributes), False

    def first_token(self) -> None:
        """From the worker that has it now."""
        self.first_token_s = self.first_token_s or time.monotonic()
        self._end_failover()

    def lose(self, tokens: int) -> None:
        self.place.end("WORKER_LOST")
        if not self._failover:
            self._failover = self._request.child("failover", {**self._choice, "splitfire.tokens_sent": tokens})

    def finish(self, reason: FinishReason.ValueType, tokens: int) -> None:
        self.finish_reason = FinishReason.Name(reason).removeprefix("FINISH_REASON_").lower()
        if self.first_token_s and tokens > 1:
            self.per_token_s = (time.monotonic() - self.first_token_s) / (tokens - 1)

    def end(self) -> None:
        self.place.end()
        self._end_failover()

    def _end_failover(self) -> None:
        if self._failover:
            self._failover.end()
            self._failover = None
