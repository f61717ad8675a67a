"""Writes tools as the TypeScript declarations that Kimi K2.5 was trained on.

Its chat template expects them in `tools_ts_str`, which the checkpoint's own tokeniser class would supply. The text must
match that class's to the byte, its oddities included.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from splitfire.chat.tools.literals import to_json

_INDENT = "  "
_BOUNDS = ("maximum", "minimum")
# The keywords that are shown in a comment, by type.
_SHOWN = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": _BOUNDS,
    "integer": _BOUNDS,
    "array": ("maxItems", "minItems"),
}
_IN_A_UNION = {"integer": "number", "object": "{}", "array": "Array<any>"} | {
    name: name for name in ("string", "number", "boolean", "null")
}


def typescript_variables(definitions: Sequence[Mapping[str, Any]]) -> tuple[list[dict[str, Any]], dict[str, str]]:
    """Returns the tools with their keys sorted, and the template variables that declare them.

    There are no variables if a schema, such as a bare `oneOf`, has no declaration. The template then shows JSON.
    """
    tools = [_sorted(definition) for definition in definitions]
    try:
        functions = "\n".join(_Function().declare(tool["function"]) for tool in tools)
    except (AttributeError, LookupError, TypeError):  # a schema is the client's, so anything may be amiss
        return tools, {}
    return tools, {"tools_ts_str": f"# Tools\n\n## functions\nnamespace functions {{\n{functions}\n}}\n"}


class _Function:
    def __init__(self) -> None:
        self._definitions: dict[str, Any] = {}
        self._is_recursive = False

    def declare(self, function: Mapping[str, Any]) -> str:
        root, lines = function["parameters"], []
        parameters = self._object(root, "")
        if self._is_recursive:
            required = set(root.get("required", ()))
            fields = ",\n".join(self._field(root, name, _INDENT, required) for name in root.get("properties", ()))
            lines.append(f"interface parameters {_braced(fields, '')}")
            parameters = "parameters"
        for name, schema in list(self._definitions.items()):
            lines.append(f"{_comment(schema.get('description'), '')}interface {name} {self._type(schema, '')}")
        lines.append(f"{_comment(function['description'], '')}type {function['name']} = (_: {parameters}) => any;")
        return "\n".join(lines)

    def _type(self, schema: Any, indent: str) -> str:
        if isinstance(schema, bool) or schema == {}:
            return "null" if schema is False else "any"
        if "$ref" in schema:
            return self._reference(schema["$ref"])
        if "anyOf" in schema:
            return " | ".join(self._type(option, indent) for option in schema["anyOf"])
        if "enum" in schema:
            return " | ".join(f'"{value}"' if isinstance(value, str) else str(value) for value in schema["enum"])
        if isinstance(kind := schema["type"], list):
            return " | ".join(_IN_A_UNION[name] for name in kind)
        if kind == "object":
            return self._object(schema, indent)
        if kind == "array":
            items, inner = schema.get("items") or {}, indent + _INDENT
            if notes := _notes(items, inner):
                return f"Array<\n{notes}{inner}{self._type(items, inner)}\n{indent}>"
            return f"Array<{self._type(items, indent)}>"
        return "number" if kind == "integer" else str(kind)

    def _reference(self, reference: str) -> str:
        if reference == "#":
            self._is_recursive = True
            return "parameters"
        name = reference.rpartition("/")[2]
        if not reference.startswith("#/$defs/") or name not in self._definitions:
            raise LookupError(reference)
        return name

    def _object(self, schema: Mapping[str, Any], indent: str) -> str:
        self._definitions |= schema.get("$defs") or {}
        inner, required = indent + _INDENT, set(schema.get("required", ()))
        names = sorted(schema.get("properties", ()), key=lambda name: name not in required)
        fields = [self._field(schema, name, inner, required) for name in names]
        if (others := schema.get("additionalProperties")) is not None:
            fields.append(f"{inner}[k: string]: {'never' if others is False else self._type(others, inner)}")
        return _braced(",\n".join(fields), indent)

    def _field(self, parent: Mapping[str, Any], name: str, indent: str, required: set[str]) -> str:
        schema = parent["properties"][name]
        notes = _notes(schema, indent)
        if isinstance(schema, dict) and (default := schema.get("default")) is not None:
            notes += f"{indent}// Default: {default if isinstance(default, int | float) else to_json(default)}\n"
        return f"{notes}{indent}{name}{'' if name in required else '?'}: {self._type(schema, indent)}"


def _notes(schema: Any, indent: str) -> str:
    """Returns the comment lines above a value: its description, then its bounds."""
    if isinstance(schema, bool):
        return ""
    is_plain = isinstance(schema.get("type"), str) and not schema.keys() & {"$ref", "anyOf", "enum"}
    keywords = _SHOWN.get(schema["type"], ()) if is_plain else ()
    bounds = ", ".join(f"{keyword}: {schema[keyword]}" for keyword in keywords if keyword in schema)
    return _comment(schema.get("description"), indent) + (bounds and f"{indent}// {bounds}\n")


def _comment(text: str | None, indent: str) -> str:
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in text.split("\n")) if text else ""


def _braced(fields: str, indent: str) -> str:
    return f"{{\n{fields}\n{indent}}}" if fields else "{}"


def _sorted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _sorted(value[key]) for key in sorted(value)}
    return list(map(_sorted, value)) if isinstance(value, list) else value
