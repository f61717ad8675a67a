"""A prompt at the start of its own completion: its text, its tokens' log-probabilities, or both."""

from collections.abc import Sequence

from splitfire.errors import RequestError
from splitfire.services.gateway.output import CompletionOutput, Echoed
from splitfire.services.gateway.params import Limits, RequestParams, Text
from splitfire.tokenizer.detokenizer import Detokenizer
from splitfire.tokenizer.tokenizer import Tokenizer
from splitfire.v1.sampling_pb2 import FINISH_REASON_UNSPECIFIED
from splitfire.v1.worker_pb2 import TokenScores

# One request's prompts may get this many log-probabilities, or those of a whole context, whichever is more.
_MIN_SCORES = 1 << 20


def check_scores(tokens: int, top_logprobs: int, limits: Limits, field: str) -> None:
    """Bounds the scores that one request can have in the gateway at once: a step may bring those of a whole prompt."""
    if tokens > (limit := max(_MIN_SCORES // (top_logprobs + 1), limits.context_tokens)):
        raise RequestError(
            f"{field} would score {tokens} tokens, but with these logprobs the limit is {limit}", field=field
        )


def echo_texts(params: RequestParams, token_ids: list[list[int]], tokenizer: Tokenizer) -> list[str]:
    """Returns each prompt's text as the client sent it, or else as its tokens spell it."""
    is_whole, pairs = params.truncate_prompt_tokens is None, zip(params.prompts, token_ids, strict=True)
    return [prompt.text if is_whole and isinstance(prompt, Text) else tokenizer.decode(ids) for prompt, ids in pairs]


class Echo:
    """Makes the outputs that hold a prompt. It counts the scores, so that a failover asks only for the rest."""

    def __init__(self, choice: int, text: str, token_ids: Sequence[int], tokenizer: Tokenizer, *, scored: bool) -> None:
        self.text = text
        self._choice = choice
        self._token_ids = token_ids if scored else ()
        self.scored_tokens = len(self._token_ids)
        self._special_ids = tokenizer.special_ids
        self._detokenizer = Detokenizer(tokenizer, skip_special_tokens=False)
        self._tokens = 0
        self._chars = 0

    @property
    def score_from(self) -> int:
        """The index of the next token to be scored, or 0 if none is left."""
        return self._tokens if self._tokens < len(self._token_ids) else 0

    def opening(self) -> CompletionOutput:
        """Returns the first output: all of the text, and the first token, which nothing predicts."""
        return self._output(self.text, [self._next(None)] if self._token_ids else [])

    def push(self, scores: Sequence[TokenScores]) -> CompletionOutput:
        return self._output("", list(map(self._next, scores)))

    def _output(self, text: str, echoed: list[Echoed]) -> CompletionOutput:
        return CompletionOutput(self._choice, None, text, 0, None, FINISH_REASON_UNSPECIFIED, echoed=echoed)

    def _next(self, scores: TokenScores | None) -> Echoed:
        token_id, offset = self._token_ids[self._tokens], self._chars
        piece = self._detokenizer.push(token_id)
        if not self.text.startswith(piece, offset):  # the tokeniser has added a start token, or an opening space
            piece = "" if token_id in self._special_ids else piece.removeprefix(" ")
        self._tokens += 1
        self._chars = min(offset + len(piece), len(self.text))
        return Echoed(token_id, offset, scores)
