"""From OpenAI's request bodies to the gateway's own requests. Unknown fields are ignored."""

import contextlib
import dataclasses
from dataclasses import dataclass, replace

from splitfire.chat.chat_format import Chat
from splitfire.errors import RequestError
from splitfire.grammar.constraints import Constraint
from splitfire.services.gateway.api.chat import read_chat
from splitfire.services.gateway.api.fields import Fields, expect, expect_items
from splitfire.services.gateway.api.ignored import Ignored
from splitfire.services.gateway.api.structured import read_constraint
from splitfire.services.gateway.api.unsupported import refuse_unsupported
from splitfire.services.gateway.params import Prompt, RequestParams, Text, Tokens
from splitfire.services.gateway.sampling import INT32_MAX, MAX_LISTED_TOKENS, MAX_STOPS, RANGES, check_count
from splitfire.v1.sampling_pb2 import Sampling

_COMPLETION_TOKENS = 16  # OpenAI's default
_MAX_PROMPTS = 1024
_NUMBERS = ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")
_INTEGERS = ("top_k", "seed", "n")


@dataclass(frozen=True)
class Call:
    request: RequestParams
    stream: bool
    include_usage: bool
    continuous_usage: bool = dataclasses.field(default=False, kw_only=True)


def parse_completion(body: Fields, request_id: str) -> Call:
    # Some clients send this route the chat route's true or false.
    asked = body.raw.get("logprobs")
    logprobs = (0 if asked else None) if isinstance(asked, bool) else body.number("logprobs", int, RANGES["logprobs"])
    return _call(body, request_id, _prompts(body), logprobs, _COMPLETION_TOKENS)


def parse_chat(body: Fields, request_id: str) -> Call:
    top = body.number("top_logprobs", int, RANGES["logprobs"])
    wanted = body.get("logprobs", bool)
    if top and not wanted:
        raise RequestError("top_logprobs needs logprobs to be true", field="top_logprobs")
    return _call(body, request_id, [read_chat(body)], (top or 0) if wanted else None, None)


def parse_tokenize(body: Fields) -> Prompt:
    if body.raw.get("messages") is None:
        return Text(body.require("prompt", str), body.get("add_special_tokens", bool))
    if body.raw.get("prompt") is not None:
        raise RequestError("set only one of prompt and messages", field="prompt")
    refuse_unsupported(body)
    return read_chat(body)


def parse_detokenize(body: Fields) -> Tokens:
    return Tokens(expect_items(body.require("tokens", list), int, "tokens"), "tokens")


def agent_request(
    body: Fields,
    request_id: str,
    chat: Chat,
    constraint: Constraint | None,
    length_field: str,
    ignored: Ignored,
    stop_field: str = "stop",
) -> RequestParams:
    """For the Responses and Messages APIs. Agents ask for more tokens than most contexts have, so that is no error."""
    request = _request(body, request_id, [chat], stop_field, constraint)
    if request.sampling.n > 1:
        raise RequestError("n must be 1 on this route: use /v1/chat/completions for more", field="n")
    for name in sorted({"max_tokens", "max_completion_tokens", "max_output_tokens"} - {length_field}):
        ignored.setting(body, name, f"this route's limit is {length_field}")
    for name in ("logprobs", "top_logprobs"):
        ignored.setting(body, name, "use /v1/chat/completions for log-probabilities")
    return replace(request, soft_max_tokens=body.number(length_field, int, RANGES["max_tokens"]), gathered=True)


def _call(
    body: Fields, request_id: str, prompts: list[Prompt], logprobs: int | None, default_tokens: int | None
) -> Call:
    request, stream = _request(body, request_id, prompts), bool(body.get("stream", bool))
    length_field = "max_tokens" if body.raw.get("max_completion_tokens") is None else "max_completion_tokens"
    max_tokens = body.number(length_field, int, RANGES["max_tokens"])
    request.sampling.MergeFrom(Sampling(max_tokens=max_tokens, logprobs=logprobs))
    request = replace(request, default_max_tokens=default_tokens, max_tokens_field=length_field, gathered=not stream)
    options = body.child("stream_options")
    include, continuous = options.get("include_usage", bool), options.get("continuous_usage_stats", bool)
    return Call(request, stream, bool(include), continuous_usage=bool(include and continuous))


def _request(
    body: Fields, request_id: str, prompts: list[Prompt], stop_field: str = "stop", constraint: Constraint | None = None
) -> RequestParams:
    """Reads the fields that every route takes. `constraint` is one that was asked for in the route's own way."""
    refuse_unsupported(body)
    stop = body.raw.get(stop_field)
    sampling = Sampling(
        **{name: body.number(name, float, RANGES[name]) for name in _NUMBERS},
        **{name: body.number(name, int, RANGES[name]) for name in _INTEGERS},
        logit_bias=_logit_bias(body),
        stop=[stop] if isinstance(stop, str) else body.items(stop_field, str, MAX_STOPS),
        stop_token_ids=[
            _token_id(id_, "stop_token_ids") for id_ in body.items("stop_token_ids", int, MAX_LISTED_TOKENS)
        ],
        ignore_eos=body.get("ignore_eos", bool),
    )
    own_values = {"stop": stop, "bad_words": body.raw.get("bad_words"), "min_tokens": body.raw.get("min_tokens")}
    return RequestParams(
        id=request_id,
        model=body.get("model", str),
        prompts=prompts,
        sampling=sampling,
        cache_salt=body.get("cache_salt", str),
        skip_special_tokens=body.get("skip_special_tokens", bool),
        constraint=read_constraint(body, constraint),
        echo=bool(body.get("echo", bool)),
        cleared=frozenset(name for name, value in own_values.items() if value in ([], 0)),
    )


def _logit_bias(body: Fields) -> dict[int, float]:
    biases = body.get("logit_bias", dict) or {}
    check_count("logit_bias", biases, MAX_LISTED_TOKENS)
    return {_token_id(key, "logit_bias"): expect(bias, float, "logit_bias") for key, bias in biases.items()}


def _token_id(value: int | str, field: str) -> int:
    """One that fits the protobuf. The gateway checks it against the vocabulary."""
    with contextlib.suppress(ValueError):
        if abs(token_id := int(value)) <= INT32_MAX:
            return token_id
    raise RequestError(f"{field} has {str(value)[:40]!r}, which is not a token id", field=field)


def _prompts(body: Fields) -> list[Prompt]:
    """A text, token ids, or an array of either."""
    add_special_tokens = body.get("add_special_tokens", bool)
    value = body.raw.get("prompt")
    if value is None:
        raise RequestError("prompt is required", field="prompt")
    is_batch = isinstance(value, list) and value and isinstance(value[0], str | list)
    items = value if is_batch else [value]
    check_count("prompt", items, _MAX_PROMPTS)
    prompts: list[Prompt] = []
    for index, item in enumerate(items):
        field = f"prompt[{index}]" if is_batch else "prompt"
        if isinstance(item, str):
            prompts.append(Text(item, add_special_tokens))
        elif isinstance(item, list):
            prompts.append(Tokens(expect_items(item, int, field), field))
        else:
            raise RequestError(f"{field} must be a string or an array of token ids", field=field)
    return prompts
