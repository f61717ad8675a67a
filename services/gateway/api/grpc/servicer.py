"""GatewayService: translates between its messages and the gateway's own types."""

import time
from collections.abc import AsyncIterator
from typing import Any

import grpc

from splitfire.chat.chat_format import Chat
from splitfire.errors import RequestError
from splitfire.grammar.constraints import Constraint
from splitfire.services.gateway.api.grpc.chat import read_chat
from splitfire.services.gateway.api.grpc.interceptor import CALL
from splitfire.services.gateway.gateway import MAX_REQUEST_JOBS, Gateway
from splitfire.services.gateway.output import CompletionOutput
from splitfire.services.gateway.params import SESSION_HEADER, Prompt, RequestParams, Text, Tokens
from splitfire.services.gateway.sampling import check_count
from splitfire.v1 import gateway_pb2 as api
from splitfire.v1.gateway_pb2_grpc import GatewayServiceServicer
from splitfire.v1.worker_pb2 import TokenScores


class GatewayServicer(GatewayServiceServicer):
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def Generate(self, request: api.GenerateRequest, context: Any) -> AsyncIterator[api.GenerateResponse]:
        async with self._gateway.generate(_translate(request, context)) as generation:
            prompt_tokens, sent_tokens = generation.usage().prompt_tokens, 0
            async for outputs in generation:
                last = outputs[-1] if generation.finished else None
                for output in outputs:
                    response = self._response(output)
                    if output is last:
                        response.usage.CopyFrom(api.Usage(**vars(generation.usage())))
                    elif request.continuous_usage:
                        sent_tokens += len(response.token_ids)
                        response.usage.prompt_tokens, response.usage.completion_tokens = prompt_tokens, sent_tokens
                    yield response

    async def Tokenize(self, request: api.TokenizeRequest, context: Any) -> api.TokenizeResponse:
        if (text := request.prompt) and request.messages:
            raise RequestError("set only one of prompt and messages", field="prompt")
        token_ids = await self._gateway.tokenize(request.model, _text_or_chat(request, text))
        return api.TokenizeResponse(token_ids=token_ids, max_model_len=self._gateway.models[0].context_tokens() or 0)

    async def Detokenize(self, request: api.DetokenizeRequest, context: Any) -> api.DetokenizeResponse:
        text = await self._gateway.detokenize(request.model, Tokens(request.token_ids, "token_ids"))
        return api.DetokenizeResponse(text=text)

    async def ListModels(self, request: api.ListModelsRequest, context: Any) -> api.ListModelsResponse:
        model = api.Model(id=self._gateway.models[0].name, max_model_len=self._gateway.models[0].context_tokens() or 0)
        return api.ListModelsResponse(models=[model])

    def _response(self, output: CompletionOutput) -> api.GenerateResponse:
        response = api.GenerateResponse(index=output.choice, text=output.text, finish_reason=output.finish_reason)
        if output.reasoning or output.tool_calls or output.stop_string:
            response.reasoning, response.stop_string = output.reasoning, output.stop_string
            response.tool_calls.extend(api.ToolCall(**vars(call)) for call in output.tool_calls)
        if output.token_id is not None:
            response.token_ids.append(output.token_id)
            if (scores := output.scores) is not None:
                response.logprobs.append(self._logprobs(output.token_id, scores))
        for token in output.echoed:
            if token.scores is not None:
                response.prompt_logprobs.append(self._logprobs(token.token_id, token.scores))
        return response

    def _logprobs(self, token_id: int, scores: TokenScores) -> api.Logprobs:
        top = map(self._token_logprob, scores.top_token_ids, scores.top_logprobs)
        return api.Logprobs(chosen=self._token_logprob(token_id, scores.logprob), top=top)

    def _token_logprob(self, token_id: int, logprob: float) -> api.TokenLogprob:
        token_bytes = self._gateway.models[0].tokenizer.pieces[token_id]
        return api.TokenLogprob(token_id=token_id, token_bytes=token_bytes, logprob=logprob)


def _translate(request: api.GenerateRequest, context: grpc.aio.ServicerContext[Any, Any]) -> RequestParams:
    text = request.prompt  # each read of a string field copies it
    if sum(map(bool, (text, request.messages, request.token_ids, request.prompts))) != 1:
        message = "exactly one of prompt, messages, token_ids and prompts must be set and not empty"
        raise RequestError(message, field="prompt")
    call, time_left_s = CALL.get(), context.time_remaining()
    return RequestParams(
        id=call.request_id,
        model=request.model,
        prompts=_prompts(request, text),
        sampling=request.sampling,
        cache_salt=request.cache_salt,
        skip_special_tokens=request.skip_special_tokens if request.HasField("skip_special_tokens") else None,
        tenant=call.tenant,
        session=call.headers.get(SESSION_HEADER),
        deadline_s=None if time_left_s is None else time.monotonic() + time_left_s,
        constraint=_constraint(request.constraint),
        echo=request.echo,
    )


def _prompts(request: api.GenerateRequest, text: str) -> list[Prompt]:
    if not request.prompts:
        return [Tokens(request.token_ids, "token_ids") if request.token_ids else _text_or_chat(request, text)]
    check_count("prompts", request.prompts, MAX_REQUEST_JOBS)
    if any(each.token_ids and each.text for each in request.prompts):
        raise RequestError("each of prompts must have only one of text and token_ids", field="prompts")
    add_special_tokens = request.add_special_tokens if request.HasField("add_special_tokens") else None
    return [
        Text(text, add_special_tokens) if (text := each.text) else Tokens(each.token_ids, f"prompts[{index}]")
        for index, each in enumerate(request.prompts)
    ]


def _constraint(asked: api.Constraint) -> Constraint | None:
    field = f"constraint.{(kind := asked.WhichOneof('kind'))}"
    if kind == "json_schema":
        return Constraint.json_schema(asked.json_schema, field)
    if kind == "regex":
        return Constraint.regex(asked.regex, field)
    if kind == "choice":
        return Constraint.choice(asked.choice.options, field)
    return Constraint.json_object(field) if asked.json_object else None


def _text_or_chat(request: api.GenerateRequest | api.TokenizeRequest, text: str) -> Text | Chat:
    add_special_tokens = request.add_special_tokens if request.HasField("add_special_tokens") else None
    if not request.messages:
        return Text(text, add_special_tokens)
    return read_chat(request, add_special_tokens)
