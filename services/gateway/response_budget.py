"""Limits on the responses that a front door keeps in memory until their end: on each one, and on all together."""

from collections.abc import Callable

from splitfire.config import MIB
from splitfire.errors import Code, RequestError
from splitfire.services.gateway.output import CompletionOutput
from splitfire.v1.sampling_pb2 import Sampling

# One response may take this much, or what a whole context would take with its log-probabilities, whichever is more.
MAX_RESPONSE_BYTES = 256 * MIB
# All together may take this many times the highest such limit.
_RESPONSES_AT_LIMIT = 2
# A response below this is never failed for the total. The limit on requests in flight bounds these.
_SMALL_BYTES = MIB // 4
# Sizes are counted and not measured, so that a request can be judged before it runs. A longer token counts its length.
TOKEN_BYTES = 16
LOGPROB_BYTES = 80  # as a chat writes it, which is the longer form


class ResponseBudget:
    """The gathered responses of one gateway."""

    def __init__(self) -> None:
        self.total_bytes = 0
        self.limit_bytes = _RESPONSES_AT_LIMIT * MAX_RESPONSE_BYTES
        self.growing: set[ResponseSize] = set()

    def make_room(self) -> None:
        """Fails the largest responses while the total is over its limit, so that a small one never pays for them."""
        while self.total_bytes > self.limit_bytes and self.growing:
            largest = max(self.growing, key=lambda size: size.bytes)
            if largest.bytes < _SMALL_BYTES:
                break
            largest.release()
            message = (
                f"the server's unstreamed responses are over their limit of {self.limit_bytes // MIB} MiB together, "
                'and this is the largest: try again, or set "stream": true'
            )
            largest.fail(RequestError(message, Code.RESOURCE_EXHAUSTED))


class ResponseSize:
    """The account of one gathered response."""

    def __init__(
        self, budget: ResponseBudget, sampling: Sampling, context_tokens: int, fail: Callable[[RequestError], None]
    ) -> None:
        self.bytes = 0
        self.fail = fail
        self._budget = budget
        self._scored = sampling.HasField("logprobs")
        self._token_bytes = TOKEN_BYTES + self._scored * LOGPROB_BYTES * (sampling.logprobs + 1)
        self._limit_bytes = max(MAX_RESPONSE_BYTES, context_tokens * self._token_bytes)
        self._unfinished = 0

    def echo_bytes(self, text: str, tokens: int) -> int:
        return max(len(text), self._scored * tokens * self._token_bytes)

    def open(self, replies: int, echo_bytes: int, asked_tokens: int, field: str) -> None:
        """Raises RequestError if the echoed prompts and the tokens that the client asked for could pass the limit."""
        if (most_bytes := echo_bytes + asked_tokens * self._token_bytes) > self._limit_bytes:
            raise self._too_large(f"could reach {-(-most_bytes // MIB)} MiB", field if asked_tokens else "echo")
        self._unfinished = replies
        self._budget.limit_bytes = max(self._budget.limit_bytes, _RESPONSES_AT_LIMIT * self._limit_bytes)
        self._budget.growing.add(self)
        self._grow(echo_bytes)

    def count(self, delta: CompletionOutput) -> None:
        if self not in self._budget.growing:
            return
        if delta.token_id is not None:
            chars = len(delta.text) + len(delta.reasoning)
            self._grow(max(self._token_bytes, chars))
        if delta.finish_reason:
            self._unfinished -= 1
            if not self._unfinished:  # it counts until it has been sent, but failing it would free nothing
                self._budget.growing.discard(self)

    def release(self) -> None:
        self._budget.growing.discard(self)
        self._budget.total_bytes -= self.bytes
        self.bytes = 0

    def _grow(self, size_bytes: int) -> None:
        self.bytes += size_bytes
        self._budget.total_bytes += size_bytes
        if self.bytes > self._limit_bytes:
            self.release()
            self.fail(self._too_large("has grown too large", "stream"))
        elif self.bytes >= _SMALL_BYTES:
            self._budget.make_room()

    def _too_large(self, state: str, field: str) -> RequestError:
        message = (
            f"the response {state}, and the limit for an unstreamed response is {self._limit_bytes // MIB} MiB: "
            'set "stream": true, or ask for fewer tokens, choices or log-probabilities'
        )
        return RequestError(message, field=field)
