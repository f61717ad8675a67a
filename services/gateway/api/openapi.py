"""The OpenAPI description of the HTTP routes, made from their request models."""

import inspect
import re
from collections.abc import Iterator, Sequence

import msgspec
from starlette.routing import Route

from splitfire.services.gateway.api.endpoint import Endpoint
from splitfire.services.gateway.api.operations import OPEN_PATHS, installed_version
from splitfire.services.gateway.api.validation import SCHEMA_REFERENCE, Json, Model

_TEXT = {"type": "string"}
_ERROR = {
    "type": "object",
    "required": ["error"],
    "properties": {
        "error": {
            "type": "object",
            "required": ["message", "type"],
            "properties": {"message": _TEXT, "type": _TEXT, "param": {"type": ["string", "null"]}, "code": {}},
        }
    },
}
_SECURITY = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


def describe(routes: Sequence[Route]) -> bytes:
    _, schemas = msgspec.json.schema_components(list(dict.fromkeys(_models(Model))), ref_template=SCHEMA_REFERENCE)
    paths: dict[str, Json] = {}
    for route in routes:
        assert isinstance(route.endpoint, Endpoint)
        paths.setdefault(route.path_format, {})[route.endpoint.method.lower()] = _operation(route, route.endpoint)
    return msgspec.json.encode(
        {
            "openapi": "3.1.0",
            "info": {"title": "Splitfire", "version": installed_version()},
            "paths": paths,
            "components": {"schemas": schemas | {"Error": _ERROR}, "securitySchemes": _SECURITY},
        }
    )


def _models(base: type[Model]) -> Iterator[type[Model]]:
    """Yields every model, since only its description refers to a member of an open union."""
    for model in base.__subclasses__():
        yield model
        yield from _models(model)


def _operation(route: Route, endpoint: Endpoint) -> Json:
    answer: Json = (
        {"text/plain": {}} if route.path == "/metrics" else {"application/json": {"schema": {"type": "object"}}}
    )
    operation: Json = {
        "operationId": "_".join([endpoint.method.lower(), *re.findall(r"\w+", route.path_format)]),
        "summary": (inspect.getdoc(endpoint.handler) or "").partition("\n")[0],
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": _TEXT} for name in route.param_convertors
        ],
        "security": [] if route.path in OPEN_PATHS else [{}, *({name: []} for name in _SECURITY)],
        "responses": {
            "200": {"description": "Success", "content": answer},
            "default": {"description": "An error", "content": _json_of("Error")},
        },
    }
    if endpoint.body:
        operation["requestBody"] = {"required": True, "content": _json_of(endpoint.body.__name__)}
        if "stream" in endpoint.body.__struct_fields__:
            answer["text/event-stream"] = {}
    return operation


def _json_of(name: str) -> Json:
    return {"application/json": {"schema": {"$ref": SCHEMA_REFERENCE.format(name=name)}}}
