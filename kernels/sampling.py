"""What a back end is told, and what it answers, when it picks one token from one row of logits."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

MAX_TOP_LOGPROBS = 20

TokenMask = NDArray[np.uint32]  # token t is bit t % 32 of word t // 32


@dataclass(frozen=True, slots=True)
class LogitEdits:
    """For distinct tokens: a positive logit is divided by its penalty, a negative one multiplied; then the shift."""

    token_ids: NDArray[np.int32]
    penalties: NDArray[np.float32]
    shifts: NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class Draw:
    """The token is the one at which the kept tokens' running probability, in the order of ids, passes `uniform`."""

    temperature: float = 0.0  # 0 is greedy; otherwise at least 1e-5
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    uniform: float = 0.0  # in [0, 1)
    top_logprobs: int | None = None  # None: no log-probabilities at all
    edits: LogitEdits | None = None
    # After the edits and before the filters, the other tokens' logits become -inf. It has a bit for every column, at
    # least one of them set, and none set beyond.
    allowed: TokenMask | None = None
    scored_token: int | None = None  # nothing is picked: the answer is about this token. Only with `top_logprobs`


@dataclass(frozen=True, slots=True)
class Drawn:
    """Log-probabilities are those of the raw logits, and only filled in when the draw asked for them.

    Ranks that each hold a part of the vocabulary can merge greedy draws from `logit` and `log_sum_exp`.
    Of equal logits, the lowest id wins.
    """

    token_id: int  # -1 if the logits are not finite
    logprob: float = 0.0
    top_token_ids: tuple[int, ...] = ()
    top_logprobs: tuple[float, ...] = ()
    logit: float = 0.0  # the token's, after the edits
    log_sum_exp: float = 0.0  # of the raw logits; it comes with the log-probabilities
