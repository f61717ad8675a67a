"""Runs a generating request of any HTTP API, and sends its response."""

import asyncio
from collections.abc import Sequence

from splitfire.services.gateway.api.context import RequestContext
from splitfire.services.gateway.api.gathered import json_pieces
from splitfire.services.gateway.api.renderer import Renderer
from splitfire.services.gateway.api.sse import EventStream
from splitfire.services.gateway.gateway import Gateway
from splitfire.services.gateway.output import CompletionOutput
from splitfire.services.gateway.params import RequestParams
from splitfire.services.gateway.request import Request

UNENFORCED_HEADER = "x-splitfire-unenforced-keywords"


async def generate(gateway: Gateway, context: RequestContext, params: RequestParams, renderer: Renderer) -> None:
    with context.until_hang_up():
        await (_stream if params.stream else _gather)(gateway, context, params, renderer)


async def _stream(gateway: Gateway, context: RequestContext, params: RequestParams, renderer: Renderer) -> None:
    stream = EventStream(context, renderer)
    try:
        async with gateway.generate(params) as request:
            context.body_share.admitted()
            await stream.start(_headers(request))
            stream.send(renderer.start(request))
            await request.stream(stream.token_writer(), stream.drain)
            stream.send(renderer.last_events(request))
            stream.close()
            await context.send({"type": "http.response.body"})
    finally:
        stream.close()


async def _gather(gateway: Gateway, context: RequestContext, params: RequestParams, renderer: Renderer) -> None:
    def gather(outputs: Sequence[CompletionOutput]) -> bool:
        renderer.gather(outputs)
        return True

    async with gateway.generate(params) as request:
        context.body_share.admitted()
        renderer.start(request)
        await request.stream(gather, lambda: asyncio.sleep(0))
        await context.respond_pieces(json_pieces(renderer.whole(request)), _headers(request))


def _headers(request: Request) -> dict[str, str]:
    return {UNENFORCED_HEADER: ", ".join(request.unenforced)} if request.unenforced else {}
