"""Log-probabilities in OpenAI's forms."""

from splitfire.services.gateway.api.validation import Json
from splitfire.tokenizer.tokenizer import Pieces
from splitfire.v1.worker_pb2 import TokenScores

_MIN_LOGPROB = -9999.0  # JSON has no infinity; this is what OpenAI sends


def finite(logprob: float) -> float:
    return max(_MIN_LOGPROB, logprob)


class LogprobWriter:
    """Writes scored tokens, each with `top_count` alternatives."""

    def __init__(self, pieces: Pieces, top_count: int | None, *, ids_as_labels: bool = False) -> None:
        self._pieces = pieces
        self._top_count = top_count
        self._ids_as_labels = ids_as_labels

    def label(self, token_id: int) -> str:
        """Returns a token's text. Parts of characters are spelled out, so that they stay distinct as keys."""
        if self._ids_as_labels:
            return f"token_id:{token_id}"
        piece = self._pieces[token_id]
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)

    def entry(self, token_id: int, scores: TokenScores) -> Json:
        """Returns one token's entry in a chat completion or a response."""
        top = list(map(self._scored, scores.top_token_ids[: self._top_count], scores.top_logprobs))
        return {**self._scored(token_id, scores.logprob), "top_logprobs": top}

    def _scored(self, token_id: int, logprob: float) -> Json:
        return {"token": self.label(token_id), "logprob": finite(logprob), "bytes": list(self._pieces[token_id])}
