"""Checks a request's sampling, and fills in its defaults. What leaves here is safe in any worker."""

import secrets
from collections.abc import Collection, Sized

from splitfire.errors import CheckpointError, ContextExceeded, RequestError
from splitfire.services.gateway.request import Limits, Request
from splitfire.spec.keys import digest
from splitfire.text.generation_config import GenerationConfig
from splitfire.v1.sampling_pb2 import Sampling

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_CHARS = 1024
MAX_LISTED_TOKENS = 1024  # in logit_bias, and in stop_token_ids
MAX_BIAS = 100
INT32_MAX = 2**31 - 1
_MIN_TEMPERATURE = 1e-5

# Inclusive. Each range also fits its field's type in the protobuf.
RANGES: dict[str, tuple[float, float]] = {
    "max_tokens": (0, INT32_MAX),
    "temperature": (0, 2),
    "top_p": (0, 1),
    "top_k": (-1, INT32_MAX),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
    "seed": (-(2**63), 2**63 - 1),
    "n": (1, MAX_CHOICES),
    "logprobs": (0, MAX_LOGPROBS),
}


def check_range(field: str, value: float, bounds: tuple[float, float]) -> None:
    low, high = bounds
    if not low <= value <= high:  # NaN fails too
        raise RequestError(f"{field} must be from {low} to {high}, not {value}", field=field)


def check_count(field: str, items: Sized, limit: int) -> None:
    if len(items) > limit:
        raise RequestError(f"{field} has {len(items)} entries, but the limit is {limit}", field=field)


def check_token_ids(field: str, token_ids: Collection[int], vocab_size: int) -> None:
    for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
        if not 0 <= token_id < vocab_size:
            raise RequestError(f"{field} has token id {token_id}, but ids are from 0 to {vocab_size - 1}", field=field)


class SamplingRules:
    def __init__(self, config: GenerationConfig) -> None:
        self._end_token_ids = config.end_token_ids
        self._defaults = Sampling(
            temperature=1, top_p=1, top_k=0, min_p=0, presence_penalty=0, frequency_penalty=0, repetition_penalty=1, n=1
        )
        try:
            for name, value in config.sampling.items():
                check_range(name, value, RANGES[name])
                setattr(self._defaults, name, int(value) if name == "top_k" else value)
            _check_top_p(self._defaults)
        except RequestError as error:
            raise CheckpointError(f"generation_config.json: {error}") from None

    def resolve(self, asked: Sampling, vocab_size: int) -> Sampling:
        """Sets all but max_tokens and the seed, which `for_choice` does."""
        _check(asked, vocab_size)
        sampling = Sampling()
        sampling.CopyFrom(self._defaults)
        sampling.MergeFrom(asked)
        sampling.DiscardUnknownFields()
        # The likeliest token has at least 1 / vocab_size, so such a top_p keeps it alone.
        if sampling.temperature < _MIN_TEMPERATURE or sampling.top_p * vocab_size <= 1:
            sampling.temperature, sampling.top_p = 0, 1
        if not 0 < sampling.top_k < vocab_size:
            sampling.top_k = 0
        if not sampling.ignore_eos:
            sampling.stop_token_ids.extend(sorted(end for end in self._end_token_ids if 0 <= end < vocab_size))
        return sampling


def reply_tokens(request: Request, prompt_tokens: int, limits: Limits) -> int:
    """The most tokens in a reply to a prompt that fits the context."""
    room = limits.context_tokens - prompt_tokens
    if not request.sampling.HasField("max_tokens"):
        return room if request.default_max_tokens is None else min(room, request.default_max_tokens)
    asked, field = request.sampling.max_tokens, request.max_tokens_field
    if asked > room:
        raise ContextExceeded(
            f"the prompt has {prompt_tokens} tokens and {field} is {asked}, but {limits.context_source} is "
            f"{limits.context_tokens} tokens: {field} can be at most {room}",
            field,
            prompt_tokens + asked,
            limits.context_tokens,
        )
    return asked


def for_choice(resolved: Sampling, choice: int, max_tokens: int) -> Sampling:
    """What a worker needs for one of a prompt's n replies. The first is the reply that n = 1 gives."""
    sampling = Sampling()
    sampling.CopyFrom(resolved)
    for name in ("n", "stop", "ignore_eos"):
        sampling.ClearField(name)
    sampling.max_tokens = max_tokens
    if not resolved.HasField("seed"):
        sampling.seed = secrets.randbits(63)
    elif choice:
        # Not seed + choice, which would repeat the replies of a caller who counts seeds up.
        sampling.seed = int.from_bytes(digest(b"%d" % resolved.seed, b"%d" % choice)[:8], signed=True)
    return sampling


def _check(sampling: Sampling, vocab_size: int) -> None:
    for descriptor, value in sampling.ListFields():
        if descriptor.name in RANGES:
            check_range(descriptor.name, value, RANGES[descriptor.name])
    _check_top_p(sampling)
    for field, token_ids in (("logit_bias", sampling.logit_bias), ("stop_token_ids", sampling.stop_token_ids)):
        check_count(field, token_ids, MAX_LISTED_TOKENS)
        check_token_ids(field, list(token_ids), vocab_size)
    for bias in sampling.logit_bias.values():
        check_range("logit_bias", bias, (-MAX_BIAS, MAX_BIAS))
    check_count("stop", sampling.stop, MAX_STOPS)
    if not all(0 < len(stop) <= MAX_STOP_CHARS for stop in sampling.stop):
        raise RequestError(f"each string in stop must have from 1 to {MAX_STOP_CHARS} characters", field="stop")


def _check_top_p(sampling: Sampling) -> None:
    if sampling.HasField("top_p") and sampling.top_p == 0:
        raise RequestError("top_p must be above 0 and at most 1, not 0", field="top_p")
