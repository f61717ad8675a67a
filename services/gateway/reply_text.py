"""One reply, from tokens to what its client is sent."""

from collections.abc import Sequence

from splitfire.services.gateway.request import Delta
from splitfire.text.detokenizer import Detokenizer
from splitfire.text.reply_parser import ReplyParser
from splitfire.text.stops import StopMatcher
from splitfire.text.tools.calls import ToolCall
from splitfire.v1.sampling_pb2 import FINISH_REASON_STOP, FINISH_REASON_TOOL_CALLS, FinishReason
from splitfire.v1.worker_pb2 import TokenScores


class ReplyText:
    """It knows nothing of workers, so a reply's moves cannot show in its text."""

    def __init__(
        self, choice: int, detokenizer: Detokenizer, stops: Sequence[str], parser: ReplyParser | None, start_chars: int
    ) -> None:
        """`start_chars` is the length of the prompt, if that is echoed."""
        self._choice = choice
        self._detokenizer = detokenizer
        self._stops = StopMatcher(stops) if stops else None
        self._parser = parser
        self._chars = start_chars

    def push(self, token_id: int | None, scores: TokenScores | None, reason: FinishReason.ValueType) -> Delta:
        """`reason` is the worker's. A stop string or a call may end the reply sooner, and the delta then says so."""
        text = ""
        if token_id is not None and reason != FINISH_REASON_STOP:  # an end token counts, but is no part of the text
            text = self._detokenizer.push(token_id)
        if reason:
            text += self._detokenizer.flush()
        offset = self._chars
        self._chars += len(text)
        stop = reasoning = ""
        calls: Sequence[ToolCall] = ()
        if stops := self._stops:
            text = stops.push(text)
            if stop := stops.stopped:
                reason = FINISH_REASON_STOP
            elif reason:
                text += stops.flush()
        if parser := self._parser:
            reasoning, text, calls = parser.push(text, last=bool(reason))
            if parser.complete or (parser.called and reason == FINISH_REASON_STOP):
                reason = FINISH_REASON_TOOL_CALLS
        return Delta(self._choice, token_id, text, offset, scores, reason, stop, reasoning, calls)
