"""Checks a request's sampling, and fills in its defaults. What leaves here is safe in any worker."""

import math
import random
from collections.abc import Collection, Iterable, Sequence, Sized

import structlog

from splitfire.chat.chat_format import Chat
from splitfire.errors import CheckpointError, ContextExceeded, RequestError
from splitfire.kv.keys import digest
from splitfire.services.gateway.params import Limits, RequestParams
from splitfire.tokenizer.generation_config import GenerationConfig
from splitfire.v1.sampling_pb2 import Sampling, TokenRules

log = structlog.get_logger()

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
    """Fills in what a request leaves unset from the checkpoint's generation_config.json."""

    def __init__(self, config: GenerationConfig, seed: int | None = None) -> None:
        self._config = config
        self._seeds = random.SystemRandom() if seed is None else random.Random(seed)  # for requests that have none
        self._defaults = Sampling(
            temperature=1, top_p=1, top_k=0, min_p=0, presence_penalty=0, frequency_penalty=0, repetition_penalty=1, n=1
        )
        try:
            for name, value in config.sampling.items():
                check_range(name, value, RANGES[name])
                setattr(self._defaults, name, int(value) if name == "top_k" else value)
            _check_top_p(self._defaults)
            _check_stops("stop_strings", config.stop_strings)
        except RequestError as error:
            raise CheckpointError(f"generation_config.json: {error}") from None
        if config.unsupported:
            log.warning(
                "these settings in generation_config.json are not applied", fields=", ".join(config.unsupported)
            )

    def resolve(self, request: RequestParams, vocab_size: int) -> Sampling:
        """Sets all but max_tokens and the seed, which `for_choice` does."""
        asked = request.sampling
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
        if _is_constrained(request):  # only the grammar knows where the text may end
            sampling.ClearField("stop")
            sampling.ClearField("stop_token_ids")
        elif not asked.stop and "stop" not in request.cleared:
            sampling.stop.extend(self._config.stop_strings)
        if not sampling.ignore_eos:
            sampling.stop_token_ids.extend(sorted(_known(self._config.end_token_ids, vocab_size)))
        self._add_token_rules(sampling, request, vocab_size)
        return sampling

    def reply_tokens(self, request: RequestParams, prompt_tokens: int, limits: Limits) -> int:
        """Returns the most tokens in a reply to a prompt that fits the context."""
        room, asked, field = limits.context_tokens - prompt_tokens, self.token_limit(request), request.max_tokens_field
        if asked is None:
            return room
        if asked > room and request.sampling.HasField("max_tokens"):
            raise ContextExceeded(
                f"the prompt has {prompt_tokens} tokens and {field} is {asked}, but {limits.context_source} is "
                f"{limits.context_tokens} tokens: {field} can be at most {room}",
                field,
                prompt_tokens + asked,
                limits.context_tokens,
            )
        return min(asked, room)

    def token_limit(self, request: RequestParams) -> int | None:
        """Returns the limit on a reply's tokens that holds beside the context, if there is one."""
        if request.sampling.HasField("max_tokens"):
            return min(request.sampling.max_tokens, self._config.max_tokens_cap or request.sampling.max_tokens)
        limits = (request.soft_max_tokens, self._config.max_new_tokens, request.default_max_tokens)
        limit, cap = next((limit for limit in limits if limit is not None), None), self._config.max_tokens_cap
        return min(limit, cap) if limit and cap else limit

    def for_choice(
        self, request: RequestParams, resolved: Sampling, choice: int, prompt_tokens: int, max_tokens: int
    ) -> Sampling:
        """Returns what a worker needs for one of a prompt's n replies. The first is the reply that n = 1 gives."""
        sampling, config = Sampling(), self._config
        sampling.CopyFrom(resolved)
        for name in ("n", "ignore_eos"):
            sampling.ClearField(name)
        sampling.max_tokens = max_tokens
        least = config.min_length - prompt_tokens if config.min_new_tokens is None else config.min_new_tokens
        if least > 0 and "min_tokens" not in request.cleared:
            sampling.token_rules.min_tokens = min(least, max_tokens)
        if not resolved.HasField("seed"):
            sampling.seed = self._seeds.getrandbits(63)
        elif choice:
            # Not seed + choice, which would repeat the replies of a caller who counts seeds up.
            sampling.seed = int.from_bytes(digest(b"%d" % resolved.seed, b"%d" % choice)[:8], signed=True)
        return sampling

    def _add_token_rules(self, sampling: Sampling, request: RequestParams, vocab_size: int) -> None:
        """Adds the checkpoint's bans and biases, but for the tokens that the request's logit_bias names."""
        config, own_ids = self._config, set(request.sampling.logit_bias)
        suppressed, biases = list(config.suppress_tokens), dict(config.sequence_bias)
        for word in () if "bad_words" in request.cleared else config.bad_words_ids:
            if len(word) > 1:
                biases[tuple(word)] = -math.inf
            elif word[0] not in config.end_token_ids:  # as in transformers
                suppressed.append(word[0])
        for token_id in _known(suppressed, vocab_size) - own_ids:
            sampling.logit_bias[token_id] = -math.inf
        rules = TokenRules(
            begin_suppress_token_ids=_known(config.begin_suppress_tokens, vocab_size) - own_ids,
            no_repeat_ngram_size=min(config.no_repeat_ngram_size, INT32_MAX),
        )
        for token_ids, bias in biases.items():
            if token_ids[-1] not in own_ids and _known(token_ids, vocab_size) == set(token_ids):
                rules.sequence_biases.add(token_ids=token_ids, bias=bias)
        if rules.ByteSize():
            sampling.token_rules.CopyFrom(rules)


def _is_constrained(request: RequestParams) -> bool:
    """Whether a grammar holds the whole answer. With strict tools under `auto`, it holds only the calls."""
    prompt = request.prompts[0]
    return request.constraint is not None or (isinstance(prompt, Chat) and prompt.tool_use.choice == "required")


def _known(token_ids: Iterable[int], vocab_size: int) -> set[int]:
    return {token_id for token_id in token_ids if 0 <= token_id < vocab_size}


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
    _check_stops("stop", sampling.stop)
    if sampling.HasField("token_rules"):
        raise RequestError("token_rules is for the gateway to set, and not for a request", field="token_rules")


def _check_stops(field: str, stops: Sequence[str]) -> None:
    check_count(field, stops, MAX_STOPS)
    if not all(0 < len(stop) <= MAX_STOP_CHARS for stop in stops):
        raise RequestError(f"each string in {field} must have from 1 to {MAX_STOP_CHARS} characters", field=field)


def _check_top_p(sampling: Sampling) -> None:
    if sampling.HasField("top_p") and sampling.top_p == 0:
        raise RequestError("top_p must be above 0 and at most 1, not 0", field="top_p")
