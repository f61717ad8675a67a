"""Schema normalisation: rewrites a JSON schema into the keywords that llguidance enforces.

What cannot be rewritten is removed, and its keyword is reported as unenforced. llguidance is told to treat `oneOf` as
`anyOf`, so that is reported unless its branches exclude each other.
"""

import re
from typing import Any

from splitfire.grammar.patterns import PatternTranslator
from splitfire.grammar.schemas import Schema, compiled_schemas, listed, members, target_of
from splitfire.grammar.unions import Unions

# llguidance's formats allow the year 0, February 29 of any year, and a 60th second in any minute.
_YEAR = "([1-9]...|0[1-9]..|00[1-9].|000[1-9])"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DATE = f"({_YEAR}-(1.-..|0[^2]-..|02-[01].|02-2[0-8])|(..{_FOURTH}|{_FOURTH}00)-02-29)"
_TIME = "..:..:[0-5]"
_CORRECTIONS = {"date": f"^{_DATE}", "time": f"^{_TIME}", "date-time": f"^{_DATE}.{_TIME}"}
_NATIVE_FORMATS = (*_CORRECTIONS, "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_OTHER_STANDARD_FORMATS = (
    *("idn-email", "idn-hostname", "iri", "iri-reference", "uri-reference", "uri-template"),
    *("json-pointer", "relative-json-pointer", "regex"),
)


def _uuid(version: str, variant: str) -> str:
    return f"^X{{8}}-X{{4}}-{version}X{{3}}-{variant}X{{3}}-X{{12}}$".replace("X", "[0-9a-fA-F]")


def _base64(signs: str) -> str:
    return "^(X{4})*(X{2}==|X{3}=)?$".replace("X", f"[A-Za-z0-9{signs}]")


# Formats that pydantic adds to the standard's, and the schemas that they stand for.
_EXTRA_FORMATS: dict[str, Schema] = {
    **{f"uuid{version}": {"pattern": _uuid(version, "[89abAB]")} for version in "12345678"},
    "base64": {"pattern": _base64("+/")},
    "base64url": {"pattern": _base64("_-")},
    "fraction": {"pattern": r"^-?[0-9]+(/[1-9][0-9]*|\.[0-9]+)?$"},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
    **{name: {} for name in ("binary", "password", "path")},
}

# llguidance keeps numbers as doubles, which round larger integers.
_MAX_EXACT = (1 << 53) - 1
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}  # each with its outer side

_UNENFORCEABLE = frozenset(
    {
        *("not", "if", "then", "else", "dependencies", "dependentRequired", "dependentSchemas", "propertyNames"),
        *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems", "unevaluatedProperties"),
        *("contentSchema", "$dynamicRef", "$recursiveRef"),
    }
)
# These restrict nothing, but llguidance refuses them, or refuses a recursive reference that stands beside one.
_ANNOTATIONS = ("discriminator", "deprecated", "nullable", "$vocabulary", "$dynamicAnchor", "$recursiveAnchor")
_DESCRIPTIVE = frozenset(("type", "title", "description", "default", "examples"))
_MAX_LISTED_NAMES = 256  # llguidance refuses about 500 optional properties
_MAX_COPIED_CHARS = 128 << 10  # of the schemas of `propertyNames`, since many may refer to one large definition


class Inexact(Exception):
    """The schema asks for a number that a grammar would round."""


def normalise(root: Schema) -> set[str]:
    """Rewrites a schema in place, and returns the keywords that its grammar will not fully enforce."""
    schemas, unions = list(compiled_schemas(root)), Unions(root)
    # Unions are judged first, as the client wrote them.
    with_unions = [schema for schema in schemas if listed(schema, "oneOf")]
    unenforced = set() if all(map(unions.is_exclusive, with_unions)) else {"oneOf"}
    # pydantic leaves a tag that has a default out of `required`, yet cannot parse the union without it.
    for branch, tag in [each for schema in with_unions for each in unions.tagged(schema)]:
        if tag not in listed(branch, "required"):
            branch["required"] = [tag, *listed(branch, "required")]
    rewriter = _Rewriter(root)
    for schema in schemas:
        rewriter.rewrite(schema)
    return unenforced | rewriter.unenforced


class _Rewriter:
    def __init__(self, root: Schema) -> None:
        self.unenforced: set[str] = set()
        self._root = root
        self._patterns = PatternTranslator()
        self._copied_chars = 0

    def rewrite(self, schema: Schema) -> None:
        """Rewrites one schema, but not those within it. None of them moves, since a `$ref` may point to it."""
        _bound_numbers(schema)
        self._format(schema)
        self._pattern(schema)
        self._pattern_properties(schema)
        self._property_names(schema)
        self._property_counts(schema)
        if schema.get("not") in ({}, True):  # zod's `never` and `undefined`
            del schema["not"]
            schema["enum"] = []
        if schema.get("uniqueItems") is False or schema.get("maxItems") in (0, 1):
            schema.pop("uniqueItems", None)
        self.unenforced |= schema.keys() & _UNENFORCEABLE
        for keyword in schema.keys() & {*_UNENFORCEABLE, *_ANNOTATIONS}:
            del schema[keyword]

    def _format(self, schema: Schema) -> None:
        if not isinstance(name := schema.get("format"), str):
            return
        if name in _NATIVE_FORMATS:
            _also(schema, {"pattern": _CORRECTIONS[name]} if name in _CORRECTIONS else {})
            return
        del schema["format"]
        # zod labels its own patterns with formats such as `cuid` and `starts_with`.
        is_label = name not in _OTHER_STANDARD_FORMATS and any(
            isinstance(part, dict) and "pattern" in part for part in (schema, *listed(schema, "allOf"))
        )
        if is_label or "string" not in (listed(schema, "type") or [schema.get("type", "string")]):
            return
        if name in _EXTRA_FORMATS:
            _also(schema, _EXTRA_FORMATS[name])
        else:
            self.unenforced.add("format")

    def _pattern(self, schema: Schema) -> None:
        if isinstance(schema.get("pattern"), str):
            patterns, exact = self._patterns.translate(schema["pattern"])
            schema["pattern"] = patterns[0] if patterns else ""
            _also(schema, *({"pattern": pattern} for pattern in patterns[1:]))
            if not exact:
                self.unenforced.add("pattern")

    def _pattern_properties(self, schema: Schema) -> None:
        patterned = [(self._patterns.as_one(key), each) for key, each in members(schema, "patternProperties").items()]
        if any(pattern is None for pattern, _ in patterned):
            self.unenforced |= schema.keys() & {"patternProperties", "additionalProperties"}
            del schema["patternProperties"]
            schema.pop("additionalProperties", None)
        elif patterned:
            schema["patternProperties"] = dict(patterned)

    def _property_names(self, schema: Schema) -> None:
        """Enforces `propertyNames` as a list of the names, or as one pattern that each must match."""
        names = {} if schema.get("propertyNames") is True else schema.get("propertyNames")
        if isinstance(names, dict) and names.keys() - _DESCRIPTIVE == {"$ref"}:
            names = target_of(names["$ref"], self._root)
        if not isinstance(names, dict) or self._copied_chars > _MAX_COPIED_CHARS:
            return
        patterns = _name_patterns(names, self._patterns)
        self._copied_chars += len(str(names))
        if patterns and "patternProperties" in schema:  # llguidance takes only patterns that exclude each other
            return
        pattern, options = next(filter(None, patterns.values()), None), _names_listed(names)
        if 0 < len(options) <= _MAX_LISTED_NAMES and not schema.keys() & {"minProperties", "maxProperties"}:
            # Under a pattern a name could repeat, and a comma could follow the last one.
            _also(schema, {"properties": dict.fromkeys(options, True), "additionalProperties": False})
        elif pattern:
            _also(schema, {"patternProperties": {pattern: True}, "additionalProperties": False})
        if len(patterns) == bool(pattern):
            del schema["propertyNames"]

    def _property_counts(self, schema: Schema) -> None:
        """Removes the counts that llguidance refuses: beside optional properties, all but "at least or at most one"."""
        least, most = schema.get("minProperties", 0), schema.get("maxProperties")
        if not (least or most is not None) or not isinstance(least, int) or not isinstance(most, int | None):
            return
        required = {name for name in listed(schema, "required") if isinstance(name, str)}
        if least > len(required) + 1:  # a grammar cannot keep a model from repeating a name
            self.unenforced.add("minProperties")
        is_closed = schema.get("additionalProperties") is False and "patternProperties" not in schema
        is_about_one = least <= len(required) + 1 and most in (None, len(required) + 1)
        if members(schema, "properties").keys() - required and not (is_closed and is_about_one):
            if schema.pop("minProperties", 0) > len(required):
                self.unenforced.add("minProperties")
            if schema.pop("maxProperties", None) is not None:
                self.unenforced.add("maxProperties")


def _also(schema: Schema, *others: Schema) -> None:
    """Makes a schema require the others too."""
    if any(others) and isinstance(known := schema.get("allOf", []), list):
        schema["allOf"] = [*known, *others]


def _names_listed(names: Schema) -> list[str]:
    options = [names["const"]] if "const" in names else listed(names, "enum")
    return [each for each in options if isinstance(each, str)]


def _name_patterns(names: Schema, translator: PatternTranslator) -> dict[str, str | None]:
    """Returns a pattern for each rule in a schema of property names, or None for a rule that has none."""
    patterns: dict[str, str | None] = {}
    for keyword in sorted(names.keys() - _DESCRIPTIVE, key=lambda keyword: (keyword == "format", keyword)):
        value = names[keyword]
        if keyword in ("const", "enum"):
            patterns[keyword] = f"^(?:{'|'.join(map(re.escape, _names_listed(names)))})$"
        elif keyword in ("minLength", "maxLength"):
            patterns["length"] = f"^(?s:.{{{names.get('minLength', 0)},{names.get('maxLength', '')}}})$"
        elif keyword == "format" and isinstance(value, str):
            patterns[keyword] = _uuid("X", "X") if value == "uuid" else _EXTRA_FORMATS.get(value, {}).get("pattern")
        else:
            patterns[keyword] = translator.as_one(value) if keyword == "pattern" else None
    return patterns


def _bound_numbers(schema: Schema) -> None:
    for keyword, side in _BOUNDS.items():
        if isinstance(bound := schema.get(keyword), int | float) and side * bound > _MAX_EXACT:
            schema[keyword] = side * _MAX_EXACT
    for keyword in (*_BOUNDS, "const", "enum"):
        if _is_inexact(schema.get(keyword)):
            raise Inexact(f"its {keyword} has a number beyond ±{_MAX_EXACT}: use a string")


def _is_inexact(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_is_inexact, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float) and abs(value) > _MAX_EXACT
