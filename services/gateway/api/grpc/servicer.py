"""The servicer of GatewayService, the gateway's gRPC API."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from typing import Any

from splitfire.services.gateway.api.grpc.interceptor import CALL
from splitfire.services.gateway.api.grpc.pooling import embed_response, read_embed, read_rerank, rerank_response
from splitfire.services.gateway.api.grpc.requests import read_params, read_tokenize_prompt
from splitfire.services.gateway.api.grpc.responses import stream_responses, whole_response
from splitfire.services.gateway.gateway import Gateway
from splitfire.services.gateway.params import Tokens, cache_namespace
from splitfire.tokenizer.tokenizer import Tokenizer
from splitfire.v1 import gateway_pb2 as api
from splitfire.v1.gateway_pb2_grpc import GatewayServiceServicer


class GatewayServicer(GatewayServiceServicer):
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._why_no_images = gateway.why_no_images

    async def Generate(self, request: api.GenerateRequest, context: Any) -> AsyncIterator[api.GenerateResponse]:
        params = read_params(request, call := CALL.get(), context.time_remaining(), self._why_no_images, stream=True)
        async with self._gateway.generate(params) as running, aclosing(stream_responses(request, running)) as responses:
            call.body.admitted()
            async for response in responses:
                yield response

    async def Complete(  # type: ignore[override]
        self, request: api.GenerateRequest, context: Any
    ) -> AsyncIterator[api.CompleteResponse]:
        """Yields its one response, so that this counts against the response budget until it has been written."""
        params = read_params(request, call := CALL.get(), context.time_remaining(), self._why_no_images, stream=False)
        async with self._gateway.generate(params) as running:
            call.body.admitted()
            yield await whole_response(request, running)

    async def Embed(  # type: ignore[override]
        self, request: api.EmbedRequest, context: Any
    ) -> AsyncIterator[api.EmbedResponse]:
        """Yields its one response, so that this counts as in flight until it has been written."""
        params = read_embed(request, call := CALL.get(), context.time_remaining())
        async with self._gateway.pool(params, call.body) as finished:
            yield await embed_response(finished)

    async def Rerank(self, request: api.RerankRequest, context: Any) -> api.RerankResponse:
        params = read_rerank(request, call := CALL.get(), context.time_remaining())
        async with self._gateway.pool(params, call.body) as finished:
            return rerank_response(finished)

    async def Tokenize(self, request: api.TokenizeRequest, context: Any) -> api.TokenizeResponse:
        model = self._gateway.find_model(request.model)
        prompt = read_tokenize_prompt(request, self._why_no_images)
        token_ids = await model.tokenize(prompt, cache_namespace(CALL.get().tenant))
        response = api.TokenizeResponse(token_ids=token_ids, max_model_len=model.context_tokens() or 0)
        if request.return_token_strs:
            await asyncio.to_thread(_add_spellings, response, token_ids, model.tokenizer)
        return response

    async def Detokenize(self, request: api.DetokenizeRequest, context: Any) -> api.DetokenizeResponse:
        model, tokens = self._gateway.find_model(request.model), Tokens(request.token_ids, "token_ids")
        return api.DetokenizeResponse(text=await model.detokenize(tokens, skips_special=request.skip_special_tokens))

    async def ListModels(self, request: api.ListModelsRequest, context: Any) -> api.ListModelsResponse:
        models = {name: self._gateway.find_model(name) for name in self._gateway.names()}
        return api.ListModelsResponse(
            models=[
                api.Model(id=name, max_model_len=model.context_tokens() or 0, root=model.name)
                for name, model in models.items()
            ]
        )


def _add_spellings(response: api.TokenizeResponse, token_ids: Sequence[int], tokenizer: Tokenizer) -> None:
    for token_id in token_ids:
        response.token_strs.append(tokenizer.spelling(token_id))
        response.token_bytes.append(tokenizer.pieces[token_id])
