"""What a benchmark sends, and when. The seed decides all of it."""

import itertools
import random
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any

# Common enough that a tokeniser makes one token of each.
_WORDS = """time year day way man world life hand part child eye place work week case point number group fact home water
room area money story month book job word side kind head house friend hour game line end law car city name team idea
body face door art war party result change reason moment air light road river tree school music field table"""


class Api(StrEnum):
    COMPLETIONS = "completions"
    CHAT = "chat"


def request_body(model: str, output_tokens: int, ignore_eos: bool) -> dict[str, Any]:
    """Returns a request's body without its prompt."""
    body: dict[str, Any] = {
        "model": model,
        "max_tokens": output_tokens,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    return body | {"ignore_eos": True} if ignore_eos else body


@dataclass(frozen=True)
class Workload:
    seed: int
    requests: int
    prompt_tokens: int
    output_tokens: int
    ignore_eos: bool
    api: Api
    # Exactly one of these is set.
    rate_per_s: float | None
    concurrency: int | None

    @property
    def load(self) -> str:
        return f"{self.concurrency} at a time" if self.concurrency else f"{self.rate_per_s:g} a second"

    def settings(self) -> dict[str, Any]:
        return asdict(self)

    def bodies(self, model: str) -> list[dict[str, Any]]:
        words, rng = _WORDS.split(), random.Random(f"prompts {self.seed}")
        return [self._body(model, " ".join(rng.choices(words, k=self.prompt_tokens))) for _ in range(self.requests)]

    def arrivals_s(self) -> list[float]:
        """Returns when each request is due, counted from the first: a Poisson process."""
        assert self.rate_per_s is not None
        rng = random.Random(f"arrivals {self.seed}")
        waits_s = (rng.expovariate(self.rate_per_s) for _ in range(self.requests - 1))
        return list(itertools.accumulate(waits_s, initial=0.0))

    def _body(self, model: str, prompt: str) -> dict[str, Any]:
        body = request_body(model, self.output_tokens, self.ignore_eos)
        if self.api is Api.CHAT:
            return body | {"messages": [{"role": "user", "content": prompt}]}
        return body | {"prompt": prompt}
