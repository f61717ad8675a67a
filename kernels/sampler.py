"""The sampler's interface: a step's sampling parameters and its sampled tokens, both as arrays."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from splitfire.kernels.batch import Batch, Rows

MAX_TOP_LOGPROBS = 20
PLACEHOLDER = -1  # among a batch's token ids: the token that was last sampled for the row's slot

# How to pick one token from one row of logits: first the edits, then the mask, then temperature, top-k, top-p and
# min-p. The pick is the token at which the kept tokens' cumulative probability, in the order of ids, passes `uniform`.
SAMPLING_ROW = np.dtype(
    [
        ("temperature", np.float32),  # 0 is greedy, and of equal logits the lowest id wins; otherwise at least 1e-5
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("uniform", np.float32),  # in [0, 1)
        ("top_k", np.int32),  # below the vocabulary's size; 0 keeps all
        ("top_logprobs", np.int32),  # at most the vocabulary's size; -1 for no log-probabilities at all
        ("first_edit", np.int32),
        ("end_edit", np.int32),
        ("mask", np.int32),  # an index into the step's masks, or -1
        ("scored_token", np.int32),  # unless -1, nothing is picked, and the output is about this token
        ("slot", np.int32),  # a slot's rows are adjacent, and the output of the last becomes its last token
    ]
)
# A positive logit is divided by the penalty and a negative one multiplied by it, and then the shift is added.
LOGIT_EDIT = np.dtype([("token_id", np.int32), ("penalty", np.float32), ("shift", np.float32)])
# Log-probabilities are those of the raw logits, and only as many are filled in as the row asked for.
SAMPLED_TOKEN = np.dtype(
    [
        ("token_id", np.int32),  # -1 if the logits are not finite
        ("logprob", np.float32),
        ("top_token_ids", np.int32, MAX_TOP_LOGPROBS),
        ("top_logprobs", np.float32, MAX_TOP_LOGPROBS),
    ]
)

LogitEdits = NDArray[np.void]  # of LOGIT_EDIT; one row's are for distinct tokens
SamplerOutput = NDArray[np.void]  # of SAMPLED_TOKEN
TokenMask = NDArray[np.uint32]  # token t is allowed if bit t % 32 of word t // 32 is set. At least one must be

NO_EDITS: LogitEdits = np.empty(0, LOGIT_EDIT)
NO_MASKS: TokenMask = np.empty((0, 0), np.uint32)
NO_OUTPUT: SamplerOutput = np.empty(0, SAMPLED_TOKEN)


class SamplingMetadata(NamedTuple):
    """A step's input to the sampler. The arrays are contiguous."""

    rows: NDArray[np.void]  # of SAMPLING_ROW, one for each row of logits
    edits: LogitEdits = NO_EDITS
    masks: TokenMask = NO_MASKS  # [mask, word], with just enough words for the vocabulary

    def check(self, logits: Rows) -> None:
        if len(self.rows) != logits.row_set.count[0]:
            raise ValueError(f"{logits.row_set.count[0]} rows of logits got sampling parameters for {len(self.rows)}")


class Sampler(Protocol):
    """Picks tokens, and keeps each slot's last one on the device, where the next step finds it."""

    def fill_placeholders(self, batch: Batch) -> None:
        """Replaces each PLACEHOLDER among the batch's token ids. It is an operation of the captured forward pass."""

    def sample(self, logits: Rows, metadata: SamplingMetadata) -> Callable[[], SamplerOutput]:
        """Starts to sample, perhaps over the logits. Returns a function that awaits the output, on any thread."""


def sampling_row(
    temperature: float = 0.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    uniform: float = 0.0,
    top_logprobs: int = -1,
    edits: range = range(0),
    mask: int = -1,
    scored_token: int = -1,
    slot: int = 0,
) -> tuple[float, ...]:
    """Returns the fields of one SAMPLING_ROW."""
    return temperature, top_p, min_p, uniform, top_k, top_logprobs, edits.start, edits.stop, mask, scored_token, slot
