"""The grammar of the arguments of Gemma 4's tool calls, compiled from their JSON schema.

llguidance compiles schemas only to JSON. So objects, arrays and strings are compiled here, and a value whose schema has
any other keyword, such as `pattern`, is held to JSON, which the parser also reads. Numbers are the same in both.
"""

import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

from splitfire.chat.tools.calls import Schema
from splitfire.chat.tools.formats import GEMMA_QUOTE, Format, Slot
from splitfire.chat.tools.gemma_arguments import BARE_KEY, write_gemma, write_key
from splitfire.chat.tools.grammar import Rules, Symbol, allows_nothing, without
from splitfire.chat.tools.literals import to_json
from splitfire.grammar.constraints import literal
from splitfire.grammar.normalisation import normalise
from splitfire.grammar.schemas import target_of

_ANNOTATIONS = {
    *("title", "description", "default", "examples", "readOnly", "writeOnly"),
    *("$schema", "$id", "$anchor", "$comment", "$defs", "definitions"),
}
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems")
_NUMERIC = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_COMPILED = {"type", "items", "properties", "required", "additionalProperties", *_COUNTS, *_NUMERIC}
_SCALARS = ("number", "integer", "boolean", "null")
_TYPES = ("object", "array", "string", *_SCALARS)
_UNIONS = ("anyOf", "oneOf")


class GemmaRules(Rules):
    def __init__(self, format: Format, special_ids: Mapping[str, int], variants: Sequence[Format]) -> None:
        super().__init__(format, special_ids, variants)
        self._root: Schema = {}  # of the tool that is being compiled
        self._shared: dict[str, Symbol] = {}  # by their schema's text: the rules that all tools share
        self._references: dict[str, Symbol] = {}  # by their schema's text: the rules that depend on `_root`

    def _arguments_of(self, slot: Slot, name: str, schema: Schema) -> Symbol:
        root = deepcopy(dict(schema))
        normalise(root)
        self._root, self._references = root, {}
        return self._value(root)

    def _value(self, schema: Any) -> Symbol:
        """Returns the rule for a value. It is named before it is compiled, since a schema may refer to itself."""
        own = _restrictions(schema)
        text = to_json(own)
        known = self._references if '"$ref"' in text else self._shared
        if text not in known:
            at = len(self.lines)
            known[text] = self.add("")
            expression = self._native(own) if _is_native(own, self._root) else self._part(own, self._root)
            self.lines[at] += self.add(expression)
        return known[text]

    def _native(self, schema: Schema) -> str:
        if "$ref" in schema:
            return self._value(target_of(schema["$ref"], self._root))
        if options := _options(schema):
            return " | ".join(map(self._value, options))
        if values := _values(schema):
            return " | ".join(self._spelled(write_gemma(value)) for value in values)
        types = _types(schema)
        writers = {"object": self._object, "array": self._array, "string": self._string}
        options = [writers[name](schema) for name in types if name in writers]
        if scalars := [name for name in types if name in _SCALARS]:
            options.append(self._json({"type": scalars} | {key: schema[key] for key in schema if key in _NUMERIC}))
        return " | ".join(options)

    def _object(self, schema: Schema) -> str:
        """Returns the rule for an object. Its keys are sorted, as the template and so the model has them."""
        required, others = schema.get("required", []), schema.get("additionalProperties")
        listed = dict.fromkeys(required, True if others is None else others) | schema.get("properties", {})
        members = [
            (self.add(f"{self._spelled(write_key(key) + ':')} {self._value(listed[key])}"), key not in required)
            for key in sorted(listed, key=str.lower)
            if key in required or not _is_empty(listed[key])
        ]
        if (not listed) if others is None else not _is_empty(others):
            key = f"/{BARE_KEY}:/" + "".join(f" & ~{literal(key + ':')}" for key in listed)
            other = self.add(f"{self.add(key, terminal=True)} {self._value(others or True)}")
            members.append((self.add(f'{other} ("," {other})*'), True))
        return f'"{{" {self._in_order(members, ",")} "}}"'

    def _array(self, schema: Schema) -> str:
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if most == 0:
            return '"[" "]"'
        item = self._value(schema.get("items", True))
        more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}'
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _string(self, schema: Schema) -> str:
        lengths = f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"
        text = self.add(f"{without([GEMMA_QUOTE])} & {lengths}", terminal=True)
        return f"{self._sequence([GEMMA_QUOTE])} {self._text_then(text, GEMMA_QUOTE)}"

    def _spelled(self, text: str) -> str:
        """Returns the expression for a fixed text. Its pieces stay apart, as in the rules that may be its rivals."""
        pieces = re.split(f"({re.escape(GEMMA_QUOTE)})", text)
        return " ".join(self._sequence([piece]) for piece in pieces if piece)


def _restrictions(schema: Any) -> Any:
    """Returns the schema without the keywords that allow any value."""
    if isinstance(schema, dict):
        return {key: value for key, value in schema.items() if key not in _ANNOTATIONS and not key.startswith("x-")}
    return {} if schema is True else schema


def _is_native(schema: Any, root: Schema) -> bool:
    """Returns whether a value's outermost level can be held in Gemma's notation.

    A faulty schema cannot, so that llguidance names the fault.
    """
    if not isinstance(schema, dict):
        return False
    if schema.keys() == {"$ref"}:
        return isinstance(target_of(schema["$ref"], root), dict)
    if schema.keys() & _UNIONS:
        return len(schema) == 1 and bool(_options(schema))
    if schema.keys() & {"const", "enum"}:
        return len(schema.keys() - {"type"}) == 1 and bool(_values(schema))
    counts = [schema[key] for key in _COUNTS if key in schema]
    required = schema.get("required", [])
    return (
        schema.keys() <= _COMPILED
        and bool(_types(schema))
        and all(type(count) is int and count >= 0 for count in counts)
        and all(
            schema.get(f"min{of}", 0) <= schema.get(f"max{of}", max(counts, default=0)) for of in ("Length", "Items")
        )
        and isinstance(schema.get("properties", {}), dict)
        and isinstance(required, list)
        and all(isinstance(key, str) for key in required)
        and not _is_empty(items := schema.get("items", True))
        and isinstance(items, dict | bool)
    )


def _options(schema: Schema) -> list[Any]:
    options = next((schema[keyword] for keyword in _UNIONS if keyword in schema), None)
    return [option for option in options if not _is_empty(option)] if isinstance(options, list) else []


def _values(schema: Schema) -> list[Any]:
    """Lists the values of a `const` or an `enum`. Beside any type but string and null, it lists none."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if not isinstance(values, list) or "type" not in schema:
        return values if isinstance(values, list) else []
    if not (types := set(_types(schema))) <= {"string", "null"}:
        return []
    return [each for each in values if ("null" if each is None else "string" * isinstance(each, str)) in types]


def _types(schema: Schema) -> list[str]:
    """Lists a schema's types, or none if it has a faulty one. One that only lists properties is taken for an object."""
    declared = schema.get("type", "object" if "properties" in schema else list(_TYPES))
    names = declared if isinstance(declared, list) else [declared]
    return names if all(name in _TYPES for name in names) else []


def _is_empty(schema: Any) -> bool:
    return allows_nothing(schema) or (isinstance(schema, dict) and schema.get("enum") == [])
