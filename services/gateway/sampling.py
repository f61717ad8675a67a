"""Checks a request's sampling parameters, and fills in their defaults. What leaves here is safe in any worker."""

import asyncio
import math
import random
from collections.abc import Collection, Iterable, Sequence, Sized
from typing import Final

import structlog

from splitfire.chat.chat_format import Chat
from splitfire.chat.reasoning import Reasoning
from splitfire.errors import CheckpointError, ContextExceeded, RequestError
from splitfire.kv.keys import digest
from splitfire.services.gateway.params import Limits, RequestParams
from splitfire.tokenizer.generation_config import FILE, OVERRIDE_FLAG, GenerationConfig
from splitfire.tokenizer.tokenizer import Tokenizer
from splitfire.v1.sampling_pb2 import ReasoningBudget, Sampling, TokenRules

log = structlog.get_logger()

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_CHARS = 1024
MAX_LISTED_TOKENS = 1024  # in logit_bias, and in stop_token_ids
MAX_ALLOWED_TOKENS = 1 << 18
MAX_BAD_WORDS = 1024  # and texts in text_logit_bias
MAX_WORD_CHARS = 256
MAX_WORDS_CHARS = 16_384  # of all the words of one field
MAX_BIAS = 100
INT32_MAX = 2**31 - 1
_MIN_TEMPERATURE = 1e-5
# Workers get these in other forms, or have no use for them.
_GATEWAY_FIELDS: Final = ("n", "ignore_eos", "min_tokens", "thinking_token_budget")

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
    "prompt_logprobs": (0, MAX_LOGPROBS),
    "min_tokens": (0, INT32_MAX),
    "thinking_token_budget": (-1, INT32_MAX),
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
            cause = f"which is out of vocabulary: the {vocab_size} ids are from 0 to {vocab_size - 1}"
            raise RequestError(f"{field} has token id {token_id}, {cause}", field=field)


class SamplingRules:
    """Turns a request's sampling parameters into a job's, with defaults from the checkpoint's generation_config.json.

    Call `resolve` and `add_token_rules` once for a request, and then `for_choice` for each of its completions.
    """

    def __init__(self, config: GenerationConfig, tokenizer: Tokenizer, seed: int | None = None) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._seeds = random.SystemRandom() if seed is None else random.Random(seed)  # for requests that have none
        self._defaults = Sampling(
            temperature=1, top_p=1, top_k=0, min_p=0, presence_penalty=0, frequency_penalty=0, repetition_penalty=1, n=1
        )
        try:
            for name, value in config.sampling.items():
                check_range(name, value, RANGES[name])
                setattr(self._defaults, name, int(value) if name == "top_k" else value)
            _check_stops("stop_strings", config.stop_strings)
        except RequestError as error:
            raise CheckpointError(f"{OVERRIDE_FLAG if error.field in config.overridden else FILE}: {error}") from None
        if config.unsupported:
            log.warning(
                "these settings in generation_config.json are not applied", fields=", ".join(config.unsupported)
            )

    def resolve(self, request: RequestParams, vocab_size: int) -> Sampling:
        """Checks the parameters, and returns them with every default but those of max_tokens and the seed."""
        asked = request.sampling
        _check(asked, vocab_size)
        if asked.HasField("max_tokens") and asked.min_tokens > asked.max_tokens:
            message = f"min_tokens is {asked.min_tokens}, but {request.max_tokens_field} is only {asked.max_tokens}"
            raise RequestError(message, field="min_tokens")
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
        if not sampling.ignore_eos or (asked.min_tokens and _is_constrained(request)):  # EOS always ends a grammar
            sampling.stop_token_ids.extend(sorted(_known(self._config.end_token_ids, vocab_size)))
        if request.echo and asked.HasField("logprobs"):
            sampling.prompt_logprobs = max(asked.prompt_logprobs, asked.logprobs)
        self._add_checkpoint_rules(sampling, request, vocab_size)
        return sampling

    async def add_token_rules(
        self, request: RequestParams, sampling: Sampling, vocab_size: int, reasoning: Reasoning | None
    ) -> None:
        """Turns the resolved parameters that need the tokeniser, or that may be long, into the form that workers take.

        `reasoning` is the block that the completion may think in, if there is one.
        """
        if reasoning and sampling.HasField("thinking_token_budget") and sampling.thinking_token_budget >= 0:
            budget = self._reasoning_budget(reasoning, sampling.thinking_token_budget)
            sampling.token_rules.reasoning_budget.CopyFrom(budget)
        if sampling.bad_words or sampling.text_logit_bias or sampling.allowed_token_ids:
            await asyncio.to_thread(self._add_listed_rules, request.sampling, sampling, vocab_size)

    def max_tokens_for(self, request: RequestParams, prompt_tokens: int, limits: Limits) -> int:
        """Returns the most tokens in a completion of a prompt that fits the context."""
        room, asked, field = limits.context_tokens - prompt_tokens, self.token_limit(request), request.max_tokens_field
        if (least := request.sampling.min_tokens) > room and not request.sampling.HasField("max_tokens"):
            asked, field = least, "min_tokens"
        if asked is None:
            return room
        if asked > room and (request.sampling.HasField("max_tokens") or least > room):
            raise ContextExceeded(
                f"the prompt has {prompt_tokens} tokens and {field} is {asked}, but {limits.context_source} is "
                f"{limits.context_tokens} tokens: {field} can be at most {room}",
                field,
                prompt_tokens + asked,
                limits.context_tokens,
            )
        return min(asked, room)

    def token_limit(self, request: RequestParams) -> int | None:
        """Returns the limit on a completion's tokens that holds beside the context, if there is one.

        A default gives way to a larger min_tokens.
        """
        if request.sampling.HasField("max_tokens"):
            asked: int | None = request.sampling.max_tokens
        elif (asked := request.soft_max_tokens) is None:
            defaults = (self._config.max_new_tokens, request.default_max_tokens)
            asked = next((max(limit, request.sampling.min_tokens) for limit in defaults if limit is not None), None)
        cap = self._config.max_tokens_cap
        return min(asked, cap) if asked and cap else asked

    def for_choice(
        self, request: RequestParams, resolved: Sampling, choice: int, prompt_ids: Sequence[int], max_tokens: int
    ) -> Sampling:
        """Returns what a worker needs for one of a prompt's n completions. The first is the one that n = 1 gives."""
        sampling, config = Sampling(), self._config
        sampling.CopyFrom(resolved)
        for name in _GATEWAY_FIELDS:
            sampling.ClearField(name)
        sampling.max_tokens = max_tokens
        if resolved.HasField("min_tokens"):
            least = resolved.min_tokens
        else:
            least = config.min_length - len(prompt_ids) if config.min_new_tokens is None else config.min_new_tokens
        if least > 0:
            sampling.token_rules.min_tokens = min(least, max_tokens)
        budget = sampling.token_rules.reasoning_budget
        # A chat's format has said whether its prompt opens the block.
        if budget.HasField("opening_token_id") and not _is_chat(request) and _ends_in_reasoning(prompt_ids, budget):
            budget.ClearField("opening_token_id")
        if not resolved.HasField("seed"):
            sampling.seed = self._seeds.getrandbits(63)
        elif choice:
            # Not seed + choice, which would repeat the completions of a caller who counts seeds up.
            sampling.seed = int.from_bytes(digest(b"%d" % resolved.seed, b"%d" % choice)[:8], signed=True)
        return sampling

    def _add_listed_rules(self, asked: Sampling, sampling: Sampling, vocab_size: int) -> None:
        """Replaces allowed_token_ids, text_logit_bias and bad_words by a mask, logit biases and sequence biases."""
        if asked.allowed_token_ids:
            mask = bytearray(max(asked.allowed_token_ids) // 8 + 1)
            for token_id in asked.allowed_token_ids:
                mask[token_id // 8] |= 1 << token_id % 8
            sampling.token_rules.allowed_token_mask = bytes(mask)
        biases = dict(asked.logit_bias)
        for text, bias in sorted(asked.text_logit_bias.items()):  # a map has no order, and a sum's bits need one
            for token_id in self._encode("logit_bias", text, vocab_size):
                biases[token_id] = biases.get(token_id, 0) + bias
        spellings = {spelling for word in asked.bad_words for spelling in _spellings(word)}
        for token_ids in sorted({self._encode("bad_words", spelling, vocab_size) for spelling in spellings}):
            if len(token_ids) == 1:
                biases[token_ids[0]] = -math.inf
            elif token_ids:
                sampling.token_rules.sequence_biases.add(token_ids=token_ids, bias=-math.inf, completion_only=True)
        for token_id, bias in biases.items():
            sampling.logit_bias[token_id] = bias if bias == -math.inf else min(max(bias, -MAX_BIAS), MAX_BIAS)
        for name in ("allowed_token_ids", "text_logit_bias", "bad_words"):
            sampling.ClearField(name)

    def _encode(self, field: str, text: str, vocab_size: int) -> tuple[int, ...]:
        token_ids = self._tokenizer.encode(text, add_special_tokens=False)
        check_token_ids(field, token_ids, vocab_size)
        return tuple(token_ids)

    def _reasoning_budget(self, reasoning: Reasoning, max_tokens: int) -> ReasoningBudget:
        opening, closing = map(self._tokenizer.added_ids.get, (reasoning.opening, reasoning.closing))
        if closing is None or (opening is None and not reasoning.opened):
            message = f"thinking_token_budget needs {reasoning.opening} and {reasoning.closing} to be single tokens"
            raise RequestError(f"{message}, which they are not for this model", field="thinking_token_budget")
        opening = None if reasoning.opened else opening
        return ReasoningBudget(max_tokens=max_tokens, opening_token_id=opening, closing_token_id=closing)

    def _add_checkpoint_rules(self, sampling: Sampling, request: RequestParams, vocab_size: int) -> None:
        """Adds the checkpoint's bans and biases, but for the tokens that the request's logit_bias names."""
        config, own_ids = self._config, set(request.sampling.logit_bias)
        suppressed, biases = list(config.suppress_tokens), dict(config.sequence_bias)
        for word in () if "bad_words" in request.cleared or request.sampling.bad_words else config.bad_words_ids:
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


def _is_chat(request: RequestParams) -> bool:
    return isinstance(request.prompts[0], Chat)


def _ends_in_reasoning(prompt_ids: Sequence[int], budget: ReasoningBudget) -> bool:
    markers = {budget.opening_token_id, budget.closing_token_id}
    return next(filter(markers.__contains__, reversed(prompt_ids)), None) == budget.opening_token_id


def _spellings(word: str) -> tuple[str, ...]:
    """Returns a word as it is tokenised at the start of a text, and after a space. White space is taken as it is."""
    return (bare, f" {bare}") if (bare := word.lstrip()) else (word,)


def _known(token_ids: Iterable[int], vocab_size: int) -> set[int]:
    return {token_id for token_id in token_ids if 0 <= token_id < vocab_size}


def _check(sampling: Sampling, vocab_size: int) -> None:
    for descriptor, value in sampling.ListFields():
        if descriptor.name in RANGES:
            check_range(descriptor.name, value, RANGES[descriptor.name])
    for field, token_ids, limit in (
        ("logit_bias", sampling.logit_bias, MAX_LISTED_TOKENS),
        ("stop_token_ids", sampling.stop_token_ids, MAX_LISTED_TOKENS),
        ("allowed_token_ids", sampling.allowed_token_ids, MAX_ALLOWED_TOKENS),
    ):
        if token_ids:
            check_count(field, token_ids, limit)
            check_token_ids(field, list(token_ids), vocab_size)
    for field, words in (("bad_words", sampling.bad_words), ("logit_bias", sampling.text_logit_bias)):
        if words:
            _check_words(field, words)
    for bias in (*sampling.logit_bias.values(), *sampling.text_logit_bias.values()):
        if bias != -math.inf:
            check_range("logit_bias", bias, (-MAX_BIAS, MAX_BIAS))
    _check_stops("stop", sampling.stop)
    if sampling.HasField("token_rules"):
        raise RequestError("token_rules is for the gateway to set, and not for a request", field="token_rules")


def _check_stops(field: str, stops: Sequence[str]) -> None:
    check_count(field, stops, MAX_STOPS)
    if not all(0 < len(stop) <= MAX_STOP_CHARS for stop in stops):
        raise RequestError(f"each string in {field} must have from 1 to {MAX_STOP_CHARS} characters", field=field)


def _check_words(field: str, words: Collection[str]) -> None:
    check_count(field, words, MAX_BAD_WORDS)
    if not all(0 < len(word) <= MAX_WORD_CHARS for word in words):
        raise RequestError(f"each string in {field} must have from 1 to {MAX_WORD_CHARS} characters", field=field)
    if (chars := sum(map(len, words))) > MAX_WORDS_CHARS:
        raise RequestError(f"{field} has {chars} characters in all, but the limit is {MAX_WORDS_CHARS}", field=field)
