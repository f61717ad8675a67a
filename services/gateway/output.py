"""One reply, from tokens to what its client is sent."""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

from splitfire.chat.output_parser import OutputParser
from splitfire.chat.tools.calls import ToolCall, ToolCallDelta
from splitfire.tokenizer.detokenizer import Detokenizer
from splitfire.tokenizer.stops import StopMatcher, StopStrings
from splitfire.tokenizer.tokenizer import Tokenizer
from splitfire.v1.sampling_pb2 import FINISH_REASON_STOP, FINISH_REASON_TOOL_CALLS, FinishReason
from splitfire.v1.worker_pb2 import TokenScores


class Echoed(NamedTuple):
    """One token of a prompt that is scored."""

    token_id: int
    text_offset: int
    scores: TokenScores | None  # None for the first


class CompletionOutput(NamedTuple):
    """One token of one reply. Made for every token, hence a tuple: a frozen dataclass is far slower to make."""

    choice: int  # prompt by prompt, n replies to each
    token_id: int | None  # None if a reply ends without a new token
    text: str
    text_offset: int  # the characters of the reply's earlier tokens
    scores: TokenScores | None
    finish_reason: FinishReason.ValueType
    stop_string: str = ""  # that ended the reply
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()  # each is whole
    echoed: Sequence[Echoed] = ()  # in the deltas before the first token
    context_full: bool = False  # with FINISH_REASON_LENGTH: the context ended the reply, and not a limit on its tokens
    tool_call_deltas: Sequence[ToolCallDelta] = ()  # the same calls in pieces, for streaming


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


class Stops:
    """One request's stop strings, and the special tokens that they spell out. Its replies share this."""

    def __init__(self, strings: Sequence[str], tokenizer: Tokenizer, marker_ids: Set[int]) -> None:
        """`marker_ids` are the special tokens that the reply's parser looks for."""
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
    """It knows nothing of workers, so a reply's moves cannot show in its text."""

    def __init__(
        self, choice: int, detokenizer: Detokenizer, stops: Stops | None, parser: OutputParser | None, start_chars: int
    ) -> None:
        """`start_chars` is the length of the prompt, if that is echoed."""
        self._choice = choice
        self._detokenizer = detokenizer
        self._stops = stops
        self._matcher = StopMatcher(stops.automaton) if stops else None
        self._parser = parser
        self._chars = start_chars
        if parser:
            parser.stops = self._matcher

    def push(
        self, token_id: int | None, scores: TokenScores | None, reason: FinishReason.ValueType
    ) -> CompletionOutput:
        """`reason` is the worker's. A stop string or a call may end the reply sooner, and the delta then says so."""
        text = stop = reasoning = skipped = ""
        stops, matcher, parser = self._stops, self._matcher, self._parser
        if token_id is not None and reason != FINISH_REASON_STOP:  # an end token counts, but is no part of the text
            if stops and token_id in stops.special_ids and (spelling := stops.spelling(token_id)):
                if spelling in stops.automaton.strings:  # it acts as an end token does, wherever it comes
                    stop, reason = spelling, FINISH_REASON_STOP
                if stop or self._detokenizer.skips(token_id):
                    skipped = spelling
            if not skipped:
                text = self._detokenizer.push(token_id)
        if reason:
            text += self._detokenizer.flush()
        offset = self._chars
        self._chars += len(text)
        if skipped and matcher and not (parser and (stop or parser.in_reasoning_or_call)):
            text += matcher.placeholder(skipped)
        calls: Sequence[ToolCall] = ()
        deltas: Sequence[ToolCallDelta] = ()
        if parser:
            reasoning, text, calls, deltas = parser.push(text, last=bool(reason))
        elif matcher:
            text = matcher.push(text)
            if reason:
                text += matcher.flush()
        if matcher and matcher.stopped:
            stop, reason = matcher.stopped, FINISH_REASON_STOP
        if parser and (parser.complete or (parser.called and reason == FINISH_REASON_STOP)):
            reason = FINISH_REASON_TOOL_CALLS
        return CompletionOutput(
            self._choice, token_id, text, offset, scores, reason, stop, reasoning, calls, (), False, deltas
        )

    def close(self) -> None:
        if self._parser:
            self._parser.close()
