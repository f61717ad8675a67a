"""Constraints, as OpenAI's `response_format` and as vLLM's `structured_outputs` and older `guided_*` fields."""

from collections.abc import Callable

from splitfire.errors import RequestError
from splitfire.grammar.constraints import MAX_GRAMMAR_BYTES, Constraint
from splitfire.services.gateway.api.fields import Fields


def read_constraint(body: Fields, own: Constraint | None = None) -> Constraint | None:
    """Returns the request's one constraint. `own` is what it asks for in a field that only its route has."""
    outputs = body.child("structured_outputs")
    asked = [own, _response_format(body.child("response_format"))]
    for kind, read in _READERS.items():
        for fields, name in ((outputs, kind), (body, f"guided_{kind}")):
            if fields.raw.get(name) is not None:
                asked.append(read(fields, name))
    found = [constraint for constraint in asked if constraint]
    if len(found) > 1:
        raise RequestError(f"set only one of {found[0].field} and {found[1].field}", field=found[1].field)
    return found[0] if found else None


def _response_format(fields: Fields) -> Constraint | None:
    kind = fields.require("type", str) if fields.raw else "text"
    if kind == "text":
        return None
    if kind == "json_object":
        return Constraint.json_object("response_format")
    if kind == "json_schema":
        fields.require("json_schema", dict)
        named = fields.child("json_schema")
        return Constraint.json_schema(named.require("schema", dict), named.path("schema"))
    field = fields.path("type")
    raise RequestError(f"{field} must be text, json_object or json_schema, not {kind[:40]!r}", field=field)


def _json_object(fields: Fields, name: str) -> Constraint | None:
    return Constraint.json_object(fields.path(name)) if fields.require(name, bool) else None


def _unsupported(fields: Fields, name: str) -> None:
    field = fields.path(name)
    raise RequestError(f"{field} is not supported by this server: use a schema, a regex or a choice", field=field)


_READERS: dict[str, Callable[[Fields, str], Constraint | None]] = {
    "json": lambda fields, name: Constraint.json_schema(fields.raw[name], fields.path(name)),
    "json_object": _json_object,
    "regex": lambda fields, name: Constraint.regex(fields.require(name, str), fields.path(name)),
    "choice": lambda fields, name: Constraint.choice(fields.items(name, str, MAX_GRAMMAR_BYTES), fields.path(name)),
    "grammar": _unsupported,
    "structural_tag": _unsupported,
    "whitespace_pattern": _unsupported,
}
