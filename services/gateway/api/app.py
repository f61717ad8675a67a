"""The HTTP routes."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from http import HTTPStatus
from typing import Any, TypeVar

import structlog
from google.protobuf.message import Message

from splitfire.errors import ClientDisconnected, Code, RequestError
from splitfire.services.gateway.access import Access
from splitfire.services.gateway.admission import BodyBudget, BodyShare, let_streams_run
from splitfire.services.gateway.api import cors, messages, parse
from splitfire.services.gateway.api.context import HttpError, Receive, RequestContext, Scope, Send
from splitfire.services.gateway.api.fields import Fields
from splitfire.services.gateway.api.gathered import json_pieces
from splitfire.services.gateway.api.render import ChatRenderer, CompletionRenderer, Renderer
from splitfire.services.gateway.api.responses import parse_responses
from splitfire.services.gateway.api.responses_render import ResponsesRenderer
from splitfire.services.gateway.gateway import Gateway
from splitfire.services.gateway.observability import log_failure
from splitfire.services.gateway.params import SESSION_HEADER, RequestParams
from splitfire.telemetry import tracing
from splitfire.telemetry.logs import describe_failure
from splitfire.v1.status_pb2 import ServiceStatus

log = structlog.get_logger()

T = TypeVar("T")
Handler = Callable[[RequestContext], Awaitable[None]]
AnyRenderer = Renderer | ResponsesRenderer | messages.MessagesRenderer

_OPEN_ROUTES = ("/health", "/metrics")
_RESET_ROUTE = "/reset_prefix_cache"
_MODEL_PREFIX = "/v1/models/"
# Larger bodies are checked in a thread, which the event loop can interrupt.
_INLINE_BODY_BYTES = 64 << 10


class ApiApp:
    """An ASGI application."""

    def __init__(
        self,
        gateway: Gateway,
        statuses: Callable[[], Awaitable[list[ServiceStatus]]],
        grpc_port: int,
        access: Access,
        bodies: BodyBudget,
    ) -> None:
        self._access = access
        self._bodies = bodies
        self._gateway = gateway
        self._statuses = statuses
        self._grpc_port = grpc_port
        self._created = int(time.time())
        self.routes: dict[str, tuple[str, Handler]] = {
            "/v1/completions": ("POST", partial(self._complete, parse.parse_completion, CompletionRenderer)),
            "/v1/chat/completions": ("POST", partial(self._complete, parse.parse_chat, ChatRenderer)),
            "/v1/responses": ("POST", self._respond),
            messages.ROUTE: ("POST", self._message),
            f"{messages.ROUTE}/count_tokens": ("POST", self._count_tokens),
            "/v1/models": ("GET", self._models),
            _MODEL_PREFIX: ("GET", self._model),
            "/tokenize": ("POST", self._tokenize),
            "/detokenize": ("POST", self._detokenize),
            _RESET_ROUTE: ("POST", self._reset_prefix_cache),
            "/health": ("GET", self._health),
            "/status": ("GET", self._status),
            "/metrics": ("GET", self._metrics),
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = RequestContext(scope, receive, send, BodyShare(self._bodies))
        context.cors_headers = cors.cors_headers(context, self._access)
        if context.path.startswith(messages.ROUTE):
            context.error_body = messages.error_body
        try:
            route, handler = self._route(context)
        except RequestError as error:
            await context.respond_error(error)
            return
        span = None
        if context.method == "POST":  # not the probes and scrapes
            caller = tracing.remote_span(context.header("traceparent"), context.header("tracestate"))
            attributes = {"http.request.method": "POST", "http.route": route, "url.path": context.path}
            span = tracing.start_span(f"POST {route}", caller, attributes | {"url.scheme": scope["scheme"]}, "SERVER")
        with structlog.contextvars.bound_contextvars(request_id=context.request_id), tracing.use_span(span):
            try:
                await _answer(handler, context)
            finally:
                status = context.status
                error_type = str(status.value) if status and status >= HTTPStatus.INTERNAL_SERVER_ERROR else None
                tracing.end_span(span, error_type, {"http.response.status_code": status.value} if status else None)

    def _route(self, context: RequestContext) -> tuple[str, Handler]:
        """The key comes first, so that a stranger learns nothing and no route can be left open by an oversight."""
        path = context.path.rstrip("/")
        self._access.check_browser(context.header)
        if cors.is_preflight(context):
            return path, cors.answer_preflight
        if path == _RESET_ROUTE:
            self._access.check_operator(context.header)
        elif path not in _OPEN_ROUTES:
            context.tenant = self._access.keys.admit(context.header)
        route = _MODEL_PREFIX if path.startswith(_MODEL_PREFIX) else path
        if route not in self.routes:
            raise HttpError(HTTPStatus.NOT_FOUND, f"there is no route {context.path[:200]!r}")
        method, handler = self.routes[route]
        if method != ("GET" if context.method == "HEAD" else context.method):
            message = f"this route takes {method}, not {context.method}"
            raise HttpError(HTTPStatus.METHOD_NOT_ALLOWED, message, [(b"allow", method.encode())])
        return route, handler

    async def _complete(
        self, parser: Callable[[Fields, str], parse.Call], shape: type[Renderer], context: RequestContext
    ) -> None:
        call = await self._read_call(parser, context)
        model = self._gateway.find_model(call.request.model)
        renderer = shape(
            context.request_id,
            model.name,
            model.tokenizer.pieces,
            logprobs=call.request.sampling.HasField("logprobs"),
            include_usage=call.include_usage,
            continuous_usage=call.continuous_usage,
        )
        await self._generate(call, renderer, context)

    async def _respond(self, context: RequestContext) -> None:
        call = await self._read_call(parse_responses, context)
        await self._generate(call, ResponsesRenderer(call, self._gateway.find_model(call.request.model).name), context)

    async def _message(self, context: RequestContext) -> None:
        call = await self._read_call(messages.parse_messages, context)
        await self._generate(
            call, messages.MessagesRenderer(call, self._gateway.find_model(call.request.model).name), context
        )

    async def _read_call(self, parser: Callable[[Fields, str], T], context: RequestContext) -> T:
        self._gateway.check_room()
        return await _read(context, lambda body: parser(body, context.request_id))

    async def _generate(self, call: parse.Call, renderer: AnyRenderer, context: RequestContext) -> None:
        params = replace(call.request, tenant=context.tenant, session=context.header(SESSION_HEADER))
        with context.until_hang_up():
            await self._send_generation(params, call.stream, renderer, context)

    async def _send_generation(
        self, params: RequestParams, stream: bool, renderer: AnyRenderer, context: RequestContext
    ) -> None:
        async with self._gateway.generate(params) as request:
            context.body_share.admitted()
            if stream:
                await context.start_events(renderer.failure_events, renderer.first_events(request.usage()))
                send, events = context.send, renderer.events
                async for outputs in request:
                    await send({"type": "http.response.body", "body": events(outputs), "more_body": True})
                await send({"type": "http.response.body", "body": renderer.last_events(request.usage())})
            else:
                async for outputs in request:
                    renderer.gather(outputs)
                await context.respond_pieces(json_pieces(renderer.whole(request.usage())))

    async def _tokenize(self, context: RequestContext) -> None:
        model, prompt = await _read(context, lambda body: (body.get("model", str), parse.parse_tokenize(body)))
        with context.until_hang_up():
            tokens = await self._gateway.tokenize(model, prompt)
        context_tokens = self._gateway.find_model(model).context_tokens()
        await context.respond_json({"count": len(tokens), "max_model_len": context_tokens, "tokens": tokens})

    async def _count_tokens(self, context: RequestContext) -> None:
        model, chat = await _read(context, lambda body: (body.get("model", str), messages.read_chat(body)))
        with context.until_hang_up():
            tokens = await self._gateway.tokenize(model, chat)
        await context.respond_json({"input_tokens": len(tokens)})

    async def _detokenize(self, context: RequestContext) -> None:
        model, tokens = await _read(context, lambda body: (body.get("model", str), parse.parse_detokenize(body)))
        with context.until_hang_up():
            text = await self._gateway.detokenize(model, tokens)
        await context.respond_json({"prompt": text})

    async def _reset_prefix_cache(self, context: RequestContext) -> None:
        await self._gateway.reset_prefix_cache()
        await context.respond_json({"success": True})

    async def _models(self, context: RequestContext) -> None:
        await context.respond_json({"object": "list", "data": [self._model_card()]})

    async def _model(self, context: RequestContext) -> None:
        self._gateway.find_model(context.path.removeprefix(_MODEL_PREFIX))
        await context.respond_json(self._model_card())

    def _model_card(self) -> dict[str, Any]:
        return {
            "id": self._gateway.models[0].name,
            "object": "model",
            "created": self._created,
            "owned_by": "splitfire",
            "max_model_len": self._gateway.models[0].context_tokens(),
        }

    async def _health(self, context: RequestContext) -> None:
        self._gateway.check_health()
        await context.respond_json({"status": "ok"})

    async def _status(self, context: RequestContext) -> None:
        services = _as_json(await self._statuses())
        await context.respond_json({"grpc_port": self._grpc_port, "services": services})

    async def _metrics(self, context: RequestContext) -> None:
        from splitfire.services.gateway import metrics  # its library is slow to import

        await context.respond(metrics.render_metrics(await self._statuses(), self._gateway), metrics.CONTENT_TYPE)


def _as_json(value: Any) -> Any:
    """Protobuf's own JSON would leave out zeros, and quote 64-bit numbers."""
    if isinstance(value, Message):
        return {field.name: _as_json(getattr(value, field.name)) for field in value.DESCRIPTOR.fields}
    return value if isinstance(value, str | int | float) else list(map(_as_json, value))


async def _answer(handler: Handler, context: RequestContext) -> None:
    try:
        with context.body_share:
            await handler(context)
        return
    except ClientDisconnected:
        return
    except RequestError as error:
        if context.method == "POST":  # not the health probes
            log_failure(error)
        # The answer may wait for the rest of the body, and the traceback's frames hold what has been read of it.
        failure = error.with_traceback(None)
    except Exception as error:
        log.error("request failed", exception=describe_failure(error))
        failure = RequestError("internal error; the server's log has the cause", Code.INTERNAL)
    await context.respond_error(failure)


async def _read(context: RequestContext, parser: Callable[[Fields], T]) -> T:
    body = await context.read_body()
    if len(body) <= _INLINE_BODY_BYTES:
        return parser(Fields.parse(body))
    await let_streams_run(len(body))
    return await asyncio.to_thread(lambda: parser(Fields.parse(body)))
