"""Turns a completion's tokens into its outputs: it detokenises them, looks for stop strings, and parses a chat."""

from collections.abc import Container, Iterable, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from splitfire.chat.output_parser import OutputParser
from splitfire.chat.tools.calls import ToolCall, ToolCallDelta
from splitfire.tokenizer.detokenizer import Detokenizer
from splitfire.tokenizer.stops import StopMatcher, StopStrings
from splitfire.tokenizer.tokenizer import Tokenizer
from splitfire.v1.sampling_pb2 import FINISH_REASON_STOP, FINISH_REASON_TOOL_CALLS, FinishReason
from splitfire.v1.worker_pb2 import TokenScores


class TextWriter(Protocol):
    """Writes to the client the events of tokens that have only text, one event for each."""

    def write_text(self, text: str) -> None: ...

    def write_texts(self, texts: Iterable[str]) -> None: ...


class Echoed(NamedTuple):
    """One token of a prompt that is scored."""

    token_id: int
    text_offset: int
    scores: TokenScores | None  # None for the first


class CompletionOutput(NamedTuple):
    """What one token adds to a completion. It is a tuple because a frozen dataclass is far slower to make."""

    choice: int  # prompt by prompt, n completions to each
    token_id: int | None  # None if a completion ends without a new token
    text: str
    text_offset: int  # with scores: the characters of the completion's earlier tokens
    scores: TokenScores | None
    finish_reason: FinishReason.ValueType
    stop_string: str = ""  # that ended the completion
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()  # each is whole
    echoed: Sequence[Echoed] = ()  # in the outputs before the first token
    context_full: bool = False  # with FINISH_REASON_LENGTH: the context ended it, and not a limit on its tokens
    tool_call_deltas: Sequence[ToolCallDelta] = ()  # the same calls in pieces, for streaming

    def stop_token_among(self, stop_token_ids: Container[int]) -> int | None:
        """Returns its token if that is one of these, and ended the completion where no stop string did."""
        by_token = self.finish_reason == FINISH_REASON_STOP and not self.stop_string
        return self.token_id if by_token and self.token_id in stop_token_ids else None


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    reasoning_tokens: int = 0  # of the completion tokens, with the markers around them


class Stops:
    """One request's stop strings, and the special tokens that they spell out. Its completions share this."""

    def __init__(self, strings: Sequence[str], tokenizer: Tokenizer, marker_ids: Set[int]) -> None:
        """`marker_ids` are the special tokens that a completion's parser looks for."""
        self.automaton = StopStrings(strings)
        self.special_ids = tokenizer.special_ids - marker_ids if marker_ids else tokenizer.special_ids
        self._pieces = tokenizer.pieces
        self._spellings: dict[int, str] = {}

    def spelling(self, token_id: int) -> str:
        """Returns a special token's text if a stop string contains it, and else nothing."""
        if token_id not in self._spellings:
            text = self._pieces[token_id].decode(errors="replace")
            self._spellings[token_id] = text if any(text in stop for stop in self.automaton.strings) else ""
        return self._spellings[token_id]


class OutputProcessor:
    """Makes one completion's outputs. It knows nothing of workers, so a failover cannot show in the text."""

    def __init__(
        self,
        choice: int,
        detokenizer: Detokenizer,
        stops: Stops | None,
        parser: OutputParser | None,
        *,
        start_chars: int = 0,
        min_tokens: int = 0,
        includes_stop: bool = False,
    ) -> None:
        """`start_chars` is the length of an echoed prompt. A stop string that ends within `min_tokens` is only text."""
        self.choice = choice
        self.is_plain = not (stops or parser)  # a token that ends nothing and has no score needs only `detokenizer`
        self.reasoning_tokens = 0
        self.detokenizer = detokenizer
        self._stops = stops
        self._matcher = StopMatcher(stops.automaton) if stops else None
        self._parser = parser
        self._chars = start_chars
        self._tokens_before_stops = min_tokens
        self._includes_stop = includes_stop
        if parser:
            parser.stops = self._matcher

    def push(
        self, token_id: int | None, scores: TokenScores | None, reason: FinishReason.ValueType
    ) -> CompletionOutput:
        """Returns the next token's output. `reason` is the worker's, but a stop string or a call may end it sooner."""
        text = stop = reasoning = skipped = ""
        stops, matcher, parser = self._stops, self._matcher, self._parser
        if matcher:
            matcher.enabled = self._tokens_before_stops <= 0
            self._tokens_before_stops -= 1
        is_content = token_id is not None and reason != FINISH_REASON_STOP  # an end token is no part of the text
        if token_id is not None and (is_content or self._includes_stop):
            if stops and token_id in stops.special_ids and (spelling := stops.spelling(token_id)):
                if matcher and matcher.enabled and spelling in stops.automaton.strings:  # it acts as an end token
                    stop, reason = spelling, FINISH_REASON_STOP
                if stop or self.detokenizer.skips(token_id):
                    skipped = spelling
            if not skipped:
                text = self.detokenizer.push(token_id)
        if reason:
            text += self.detokenizer.flush()
        offset = self._chars
        self._chars += len(text)
        if skipped and matcher and not (parser and (stop or parser.in_reasoning_or_call)):
            text += matcher.placeholder(skipped)
        calls: Sequence[ToolCall] = ()
        deltas: Sequence[ToolCallDelta] = ()
        if parser:
            was_reasoning = parser.in_reasoning
            reasoning, text, calls, deltas = parser.push(text, last=bool(reason))
            self.reasoning_tokens += is_content and (was_reasoning or parser.in_reasoning)
        elif matcher:
            text = matcher.push(text)
            if reason:
                text += matcher.flush()
        if matcher and matcher.stopped:
            stop, reason = matcher.stopped, FINISH_REASON_STOP
        if self._includes_stop:
            text += stop
        if parser and (parser.complete or (parser.called and reason == FINISH_REASON_STOP)):
            reason = FINISH_REASON_TOOL_CALLS
        return CompletionOutput(
            self.choice, token_id, text, offset, scores, reason, stop, reasoning, calls, (), False, deltas
        )

    def close(self) -> None:
        if self._parser:
            self._parser.close()
