"""The fields that constrain a completion's text, under the names of OpenAI, vLLM, SGLang and llama.cpp."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, get_args

from msgspec import Meta

from splitfire.errors import RequestError
from splitfire.grammar.constraints import MAX_GRAMMAR_BYTES, ConstraintKind, ConstraintSpec
from splitfire.services.gateway.api.unsupported import unsupported
from splitfire.services.gateway.api.validation import Json, Model, required

Choices = Annotated[list[str], Meta(max_length=MAX_GRAMMAR_BYTES)]


class NamedSchema(Model):
    schema: Json
    strict: bool | None = None


class OutputFormat(Model):
    """Text, any JSON object, or JSON of a schema. Chat Completions wraps the schema in `json_schema`."""

    type: Literal["text", "json_object", "json_schema"] | None = None
    json_schema: NamedSchema | None = None
    schema: Json | None = None
    strict: bool | None = None

    def constraint(self, path: str) -> ConstraintSpec | None:
        if (self.json_schema or self.schema is not None) and required(self.type, f"{path}.type") != "text":
            if self.json_schema:
                schema, strict, path = self.json_schema.schema, self.json_schema.strict, f"{path}.json_schema"
            else:
                schema, strict = self.schema or {}, self.strict
            return ConstraintSpec("json", schema, f"{path}.schema", strict=bool(strict))
        if self.type == "json_schema":
            required(None, f"{path}.json_schema" if path == "response_format" else f"{path}.schema")
        return ConstraintSpec("json_object", True, path) if self.type == "json_object" else None


class StructuredOutputs(Model):
    json: Json | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    # These three are refused.
    structural_tag: Any = None
    whitespace_pattern: Any = None
    disable_additional_properties: bool | None = None


class ConstraintFields(Model, kw_only=True):
    response_format: OutputFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Json | str | None = None
    guided_json_object: bool | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None
    json_schema: Json | str | None = None
    regex: str | None = None
    ebnf: str | None = None
    grammar: str | None = None

    def constraint(self, own: ConstraintSpec | None = None) -> ConstraintSpec | None:
        """Returns the request's one constraint. `own` is what it asks for in a field that only its route has."""
        found = list(filter(None, (own, *self._constraints())))
        if len(found) > 1:
            raise RequestError(f"set only one of {found[0].field} and {found[1].field}", field=found[1].field)
        return found[0] if found else None

    def _constraints(self) -> Iterator[ConstraintSpec | None]:
        if self.response_format:
            yield self.response_format.constraint("response_format")
        if outputs := self.structured_outputs:
            for name in ("structural_tag", "whitespace_pattern", "disable_additional_properties"):
                if getattr(outputs, name) not in (None, False):
                    raise unsupported(
                        f"structured_outputs.{name}", "by this server: use a schema, a regex or a grammar"
                    )
            for kind in _KINDS:
                if (value := getattr(outputs, kind)) not in (None, False):
                    yield ConstraintSpec(kind, value, f"structured_outputs.{kind}")
        for name, kind in _FIELD_KINDS.items():
            # llama.cpp's front ends send an empty string for none.
            if (value := getattr(self, name)) not in (None, False) and (value != "" or name.startswith("guided_")):
                yield ConstraintSpec(kind, value, name)


_KINDS: tuple[ConstraintKind, ...] = get_args(ConstraintKind)
_FIELD_KINDS: dict[str, ConstraintKind] = {
    **{f"guided_{kind}": kind for kind in _KINDS},
    "json_schema": "json",
    "regex": "regex",
    "ebnf": "grammar",
    "grammar": "grammar",
}
