"""Runs a generating request of any HTTP API, and sends its response."""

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
            await stream.run(request)
            stream.close()
            last_events = renderer.last_events(request)
            if not context.takes_chunks:  # uvicorn takes a body with no chunks only within a Content-Length
                stream.send(last_events)
                last_events = b""
            await context.send({"type": "http.response.body", "body": last_events})
    finally:
        stream.close()


async def _gather(gateway: Gateway, context: RequestContext, params: RequestParams, renderer: Renderer) -> None:
    async with gateway.generate(params) as request:
        context.body_share.admitted()
        renderer.start(request)
        await request.run(_Gatherer(renderer))
        await context.respond_pieces(json_pieces(renderer.whole(request)), _headers(request))


class _Gatherer:
    """The sink of a response that is not streamed."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer

    def write(self, outputs: Sequence[CompletionOutput]) -> None:
        self._renderer.gather(outputs)

    def text_writer(self, choice: int) -> None:
        return None


def _headers(request: Request) -> dict[str, str]:
    return {UNENFORCED_HEADER: ", ".join(request.unenforced)} if request.unenforced else {}
