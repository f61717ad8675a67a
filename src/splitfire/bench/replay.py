"""A trace as a workload, scaled down in length and in time."""

import math
import random
from collections.abc import Iterator, Sequence
from typing import Any

from splitfire.bench.trace import TRACE_BLOCK_TOKENS, TracedRequest
from splitfire.bench.workload import Api, request_body

# Within any real vocabulary, and clear of the special tokens at its start.
_TOKEN_IDS = range(256, 16_384)


class Replay:
    api = Api.COMPLETIONS  # only this route takes token ids, and only they make a prefix of an exact length
    concurrency = None

    def __init__(
        self, trace: Sequence[TracedRequest], seed: int, block_tokens: int, speed: float, ignore_eos: bool
    ) -> None:
        self.requests = len(trace)
        self.seed = seed
        self._trace = trace
        self._block_tokens = block_tokens
        self._speed = speed
        self._ignore_eos = ignore_eos

    @property
    def load(self) -> str:
        return f"a trace at {self._speed:g}x speed with {self._block_tokens} tokens for each {TRACE_BLOCK_TOKENS}"

    def settings(self) -> dict[str, Any]:
        return {
            "seed": self.seed,
            "requests": self.requests,
            "trace_block_tokens": self._block_tokens,
            "trace_speed": self._speed,
            "ignore_eos": self._ignore_eos,
            "repeated_tokens": self.repeated_tokens(),
        }

    def bodies(self, model: str) -> Iterator[dict[str, Any]]:
        """Yields the request bodies one at a time, since a whole trace's tokens may not fit in memory."""
        for request in self._trace:
            prompt = [token for hash_id in request.hash_ids for token in self._block(hash_id)]
            body = request_body(model, self._scaled(request.output_tokens), self._ignore_eos)
            yield body | {"prompt": prompt[: self._scaled(request.prompt_tokens)]}

    def arrivals_s(self) -> list[float]:
        return [request.arrival_s / self._speed for request in self._trace]

    def repeated_tokens(self) -> int:
        """Counts the prompt tokens that repeat an earlier prompt's prefix: no cache can find more."""
        seen: set[int] = set()
        tokens = 0
        for request in self._trace:
            blocks = [*(hash_id in seen for hash_id in request.hash_ids), False].index(False)
            tokens += min(blocks * self._block_tokens, self._scaled(request.prompt_tokens))
            seen.update(request.hash_ids)
        return tokens

    def _block(self, hash_id: int) -> list[int]:
        return random.Random(f"block {self.seed} {hash_id}").choices(_TOKEN_IDS, k=self._block_tokens)

    def _scaled(self, tokens: int) -> int:
        return max(1, math.ceil(tokens * self._block_tokens / TRACE_BLOCK_TOKENS))
