"""The routes of Completions and Chat Completions, of the tokeniser, and the list of models."""

import time
from datetime import UTC, datetime
from typing import Any

from starlette.routing import Route

from splitfire.chat.images import replace_marks
from splitfire.errors import RequestError
from splitfire.services.gateway.api.body import read_json, run_sized
from splitfire.services.gateway.api.context import RequestContext
from splitfire.services.gateway.api.endpoint import route
from splitfire.services.gateway.api.generation import generate
from splitfire.services.gateway.api.ignored import Ignored
from splitfire.services.gateway.api.images import ImageList, WhyNoImages, text_only
from splitfire.services.gateway.api.openai.history import read_chat
from splitfire.services.gateway.api.openai.models import (
    ChatRequest,
    ChoiceFields,
    CompletionRequest,
    DetokenizeRequest,
    TokenizeRequest,
)
from splitfire.services.gateway.api.openai.render import ChatRenderer, ChoiceRenderer, CompletionRenderer, Shape
from splitfire.services.gateway.api.sampling_fields import first_set
from splitfire.services.gateway.api.unsupported import Refusal, refuse, refuse_unsupported
from splitfire.services.gateway.api.validation import Json, convert, required, token_ids
from splitfire.services.gateway.gateway import Gateway
from splitfire.services.gateway.params import Prompt, RequestParams, Text, Tokens, cache_namespace
from splitfire.services.gateway.sampling import check_count
from splitfire.services.gateway.served_model import ServedModel
from splitfire.v1.sampling_pb2 import Sampling

_COMPLETION_TOKENS = 16  # OpenAI's default
_MAX_PROMPTS = 1024
_TOKENIZE_REFUSED = {"parse_special": Refusal((True,), "a prompt's special tokens are real, and a chat's stay text")}


class OpenAiApi:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._created = int(time.time())

    def routes(self) -> list[Route]:
        return [
            route("POST", "/v1/chat/completions", self._chat, ChatRequest),
            route("POST", "/v1/completions", self._complete, CompletionRequest),
            route("GET", "/v1/models", self._list_models),
            route("GET", "/v1/models/{model:path}", self._get_model),
            route("POST", "/tokenize", self._tokenize, TokenizeRequest),
            route("POST", "/detokenize", self._detokenize, DetokenizeRequest),
            # llama.cpp's clients may leave /v1 out of their base URL.
            route("POST", "/chat/completions", self._chat, ChatRequest),
            route("GET", "/models", self._list_models),
            route("POST", "/v1/chat/completions/input_tokens", self._count_tokens, ChatRequest),
            route("POST", "/chat/completions/input_tokens", self._count_tokens, ChatRequest),
            route("POST", "/apply-template", self._apply_template, ChatRequest),
        ]

    async def _complete(self, context: RequestContext) -> None:
        """Continues one or more prompts."""
        self._gateway.check_room(context.tenant)
        params, shape = await read_json(context, lambda document: parse_completion(document, context))
        await self._generate(context, params, shape, CompletionRenderer)

    async def _chat(self, context: RequestContext) -> None:
        """Answers a chat."""
        self._gateway.check_room(context.tenant)
        params, shape = await self._read_chat(context)
        await self._generate(context, params, shape, ChatRenderer)

    async def _read_chat(self, context: RequestContext) -> tuple[RequestParams, Shape]:
        return await read_json(context, lambda document: parse_chat(document, context, self._gateway.why_no_images))

    async def _generate(
        self, context: RequestContext, params: RequestParams, shape: Shape, renderer: type[ChoiceRenderer]
    ) -> None:
        model = self._gateway.find_model(params.model)
        await generate(self._gateway, context, params, renderer(params, shape, model.name_for(params.model)))

    async def _tokenize(self, context: RequestContext) -> None:
        """Gives the token ids of a prompt or a chat."""
        body, prompt = await read_json(context, lambda document: _parse_tokenize(document, self._gateway.why_no_images))
        model = self._gateway.find_model(body.model)
        with context.until_hang_up():
            tokens = await model.tokenize(prompt, cache_namespace(context.tenant))
            answer = {
                "count": len(tokens),
                "max_model_len": model.context_tokens(),
                "tokens": tokens,
                "token_strs": None,
            }
            if body.return_token_strs or body.with_pieces:
                answer |= await run_sized(64 * len(tokens), lambda: _spellings(body, tokens, model))
        await context.respond_json(answer)

    async def _count_tokens(self, context: RequestContext) -> None:
        """Counts the tokens of a chat's prompt."""
        _, tokens = await self._chat_tokens(context)
        await context.respond_json({"object": "response.input_tokens", "input_tokens": len(tokens)})

    async def _apply_template(self, context: RequestContext) -> None:
        """Gives a chat's prompt as text."""
        model, tokens = await self._chat_tokens(context)
        with context.until_hang_up():
            text = await model.detokenize(Tokens(tokens, "messages"))
        await context.respond_json({"prompt": text})

    async def _chat_tokens(self, context: RequestContext) -> tuple[ServedModel, list[int]]:
        params, _ = await self._read_chat(context)
        model = self._gateway.find_model(params.model)
        with context.until_hang_up():
            return model, await model.tokenize(params.prompts[0], params.namespace)

    async def _detokenize(self, context: RequestContext) -> None:
        """Gives the text of token ids."""

        def parse(document: Json) -> tuple[str | None, Tokens, bool]:
            body = convert(document, DetokenizeRequest)
            return body.model, Tokens(token_ids(body.tokens, "tokens"), "tokens"), bool(body.skip_special_tokens)

        model, tokens, skips_special = await read_json(context, parse)
        with context.until_hang_up():
            text = await self._gateway.find_model(model).detokenize(tokens, skips_special=skips_special)
        # llama.cpp's form of the request has no model, and its clients read `content`.
        await context.respond_json({"prompt": text} if model else {"prompt": text, "content": text})

    async def _list_models(self, context: RequestContext) -> None:
        """Lists the served models, under each of their names."""
        cards = [self._card(self._gateway.find_model(name), name) for name in self._gateway.names()]
        page = {"has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
        await context.respond_json({"object": "list", "data": cards, **page})

    async def _get_model(self, context: RequestContext) -> None:
        """Describes one served model."""
        name = context.scope["path_params"]["model"]
        await context.respond_json(self._card(self._gateway.find_model(name), name))

    def _card(self, model: ServedModel, name: str) -> Json:
        """Returns one object with the fields that the clients of OpenAI, vLLM and Anthropic read."""
        context_tokens = model.context_tokens()
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "splitfire",
            "root": model.name,
            "parent": model.name if model.adapter(name) else None,
            "max_model_len": context_tokens,
            "type": "model",
            "display_name": name,
            "created_at": datetime.fromtimestamp(self._created, UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
            "lifecycle": "active",
            "max_input_tokens": context_tokens,
            "max_tokens": context_tokens,
        }


def parse_completion(document: Json, context: RequestContext) -> tuple[RequestParams, Shape]:
    refuse_unsupported(document)
    body = convert(document, CompletionRequest)
    logprobs = (0 if body.logprobs else None) if isinstance(body.logprobs, bool) else body.logprobs
    default_tokens = None if body.n_predict == -1 else _COMPLETION_TOKENS
    own = {"default_max_tokens": default_tokens, "echo": bool(body.echo)}
    return _params(body, context, _prompts(body), logprobs, "cmpl-", **own), _shape(body, logprobs)


def parse_chat(
    document: Json, context: RequestContext, why_no_images: WhyNoImages = text_only
) -> tuple[RequestParams, Shape]:
    refuse_unsupported(document)
    body = convert(document, ChatRequest)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", field="top_logprobs")
    chat = read_chat(body, ImageList(why_no_images, document))
    logprobs, ignored = (body.top_logprobs or 0) if body.logprobs else None, Ignored()
    ignored.setting("verbosity", document.get("verbosity"), "it does not reach the chat template")
    prefix = ""
    if body.echo and chat.messages:  # as in vLLM, where it repeats a last message that the completion goes on from
        last, body.prompt_logprobs = chat.messages[-1], first_set(body.prompt_logprobs, logprobs)
        prefix = last["content"] if last["role"] == "assistant" or body.add_generation_prompt is False else ""
        prefix = replace_marks(prefix, [""] * len(chat.images))
    shape = _shape(body, logprobs, prefix=prefix, prompt_text=bool(body.return_prompt_text), ignored=ignored.as_field())
    return _params(body, context, [chat], logprobs, "chatcmpl-"), shape


def _params(
    body: ChoiceFields, context: RequestContext, prompts: list[Prompt], logprobs: int | None, id_prefix: str, **own: Any
) -> RequestParams:
    context.adopt_id(body.request_id)
    limits = {
        "max_completion_tokens": body.max_completion_tokens,
        "max_tokens": body.max_tokens,
        "n_predict": None if body.n_predict == -1 else body.n_predict,
    }
    field = next((name for name, limit in limits.items() if limit is not None), "max_tokens")
    own |= {"max_tokens_field": field, "gathered": not body.stream, "response_id": id_prefix + context.request_id}
    params = body.params(context, prompts, **own)
    params.sampling.MergeFrom(
        Sampling(max_tokens=limits[field], logprobs=logprobs, prompt_logprobs=body.prompt_logprobs)
    )
    return params


def _shape(body: ChoiceFields, logprobs: int | None, **own: Any) -> Shape:
    options = body.stream_options
    return Shape(
        logprobs=logprobs,
        prompt_logprobs=body.prompt_logprobs,
        include_usage=bool(options and options.include_usage),
        continuous_usage=bool(options and options.include_usage and options.continuous_usage_stats),
        token_ids=bool(body.return_token_ids),
        prompt_token_ids=bool(body.return_token_ids or body.return_prompt_token_ids),
        ids_as_labels=bool(body.return_tokens_as_token_ids),
        reasoning=body.include_reasoning is not False,
        **own,
    )


def _prompts(body: CompletionRequest) -> list[Prompt]:
    value = body.prompt
    is_batch = isinstance(value, list) and value and isinstance(value[0], str | list)
    items = value if is_batch else [value]
    check_count("prompt", items, _MAX_PROMPTS)
    prompts: list[Prompt] = []
    for index, item in enumerate(items):
        field = f"prompt[{index}]" if is_batch else "prompt"
        if isinstance(item, str):
            prompts.append(Text(item, body.add_special_tokens))
        elif isinstance(item, list):
            prompts.append(Tokens(token_ids(item, field), field))
        else:
            raise RequestError(f"{field} must be a string or an array of token ids", field=field)
    return prompts


def _parse_tokenize(document: Json, why_no_images: WhyNoImages) -> tuple[TokenizeRequest, Prompt]:
    refuse(document, _TOKENIZE_REFUSED)
    body = convert(document, TokenizeRequest)
    if body.messages is not None:
        if body.prompt is not None:
            raise RequestError("set only one of prompt and messages", field="prompt")
        refuse_unsupported(document)
        return body, read_chat(convert(document, ChatRequest), ImageList(why_no_images, document))
    if body.prompt is None and body.content is not None:
        return body, Text(body.content, bool(body.add_special))
    return body, Text(required(body.prompt, "prompt"), body.add_special_tokens)


def _spellings(body: TokenizeRequest, tokens: list[int], model: ServedModel) -> Json:
    """Returns vLLM's `token_strs`, which are the vocabulary's own spellings, or llama.cpp's tokens with their text."""
    answer: Json = {}
    if body.return_token_strs:
        answer["token_strs"] = list(map(model.tokenizer.spelling, tokens))
    if body.with_pieces:
        answer["tokens"] = [{"id": each, "piece": _text_or_bytes(model.tokenizer.pieces[each])} for each in tokens]
    return answer


def _text_or_bytes(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
