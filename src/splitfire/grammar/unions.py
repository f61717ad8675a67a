"""Proves that no value matches two branches of a `oneOf`, which a grammar can then treat as `anyOf`."""

from collections.abc import Iterator
from typing import Any

from splitfire.grammar.schemas import Schema, listed, members, target_of

_TYPES = {type(None): "null", bool: "boolean", int: "number", float: "number", str: "string", list: "array"}
_ALL_TYPES = frozenset((*_TYPES.values(), "object"))
_MAX_STEPS = 50_000  # for all the unions of one schema; beyond them nothing is proved
_MAX_DEPTH = 16

_Leaf = tuple[int, Schema]  # a schema that is no union or reference, with the number of its branch


class _Unprovable(Exception):
    pass


class Unions:
    """Examines the unions of one schema."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._steps = 0

    def is_exclusive(self, schema: Schema) -> bool:
        """Returns whether the branches of the schema's `oneOf` exclude each other, once `tagged` require their tag."""
        try:
            branches = list(enumerate(listed(schema, "oneOf")))
            return self._exclusive(branches, _tag_of(schema), schema.get("type") == "object", 0)
        except _Unprovable:
            return False

    def tagged(self, schema: Schema) -> list[tuple[Schema, str]]:
        """Lists the branches of a discriminated union that have its tag as a property, each with the tag."""
        tag = _tag_of(schema)
        try:
            leaves = [leaf for branch in listed(schema, "oneOf") if tag for leaf in self._leaves(branch, 0)]
        except _Unprovable:
            return []
        return [(leaf, tag) for leaf in leaves if tag in members(leaf, "properties")]

    def _exclusive(self, branches: list[tuple[int, Any]], tag: str, only_objects: bool, depth: int) -> bool:
        leaves = [(number, leaf) for number, branch in branches for leaf in self._leaves(branch, depth)]
        types = [_types_of(leaf) for _, leaf in leaves]
        for kind in ("object",) if only_objects else _ALL_TYPES:
            rivals = [leaf for leaf, own in zip(leaves, types, strict=True) if kind in own]
            if len({number for number, _ in rivals}) > 1 and not (
                _differ_in_value(rivals, kind) or (kind == "object" and self._differ_in_property(rivals, tag, depth))
            ):
                return False
        return True

    def _differ_in_property(self, objects: list[_Leaf], tag: str, depth: int) -> bool:
        for key in members(objects[0][1], "properties"):
            self._spend(sum(1 + len(listed(schema, "required")) for _, schema in objects))
            if all(key in members(schema, "properties") for _, schema in objects):
                optional = {
                    number for number, schema in objects if key != tag and key not in listed(schema, "required")
                }
                values = [(number, schema["properties"][key]) for number, schema in objects]
                if len(optional) <= 1 and depth < 2 and self._exclusive(values, "", False, depth + 1):
                    return True
        return False

    def _leaves(self, schema: Any, depth: int) -> Iterator[Schema]:
        """Yields schemas that between them match every value that `schema` does."""
        if not isinstance(schema, dict) or depth > _MAX_DEPTH:
            self._spend(1)
            yield from [{}] * (schema is not False)
            return
        self._spend(1 + sum(len(listed(schema, keyword)) for keyword in ("enum", "type", "required")))
        if isinstance(reference := schema.get("$ref"), str):
            self._spend(len(reference) // 16)
            yield from self._leaves(target_of(reference, self._root), depth + 1)
        elif "properties" not in schema and (options := listed(schema, "oneOf") or listed(schema, "anyOf")):
            for option in options:
                yield from self._leaves(option, depth + 1)
        else:
            yield schema

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise _Unprovable


def _tag_of(schema: Schema) -> str:
    return tag if isinstance(tag := members(schema, "discriminator").get("propertyName"), str) else ""


def _values_of(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else listed(schema, "enum")


def _types_of(schema: Schema) -> frozenset[str]:
    if values := _values_of(schema):
        return frozenset(_TYPES.get(type(value), "object") for value in values)
    names = [name for name in listed(schema, "type") or [schema.get("type")] if isinstance(name, str)]
    return frozenset("number" if name == "integer" else name for name in names) or _ALL_TYPES


def _differ_in_value(leaves: list[_Leaf], kind: str) -> bool:
    """Returns whether each leaf lists its values, and no two branches share one of the scalar type `kind`."""
    owners: dict[object, int] = {}
    return kind not in ("array", "object") and all(
        (values := _values_of(schema))
        and all(owners.setdefault(value, number) == number for value in values if _TYPES.get(type(value)) == kind)
        for number, schema in leaves
    )
