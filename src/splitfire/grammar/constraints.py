"""Constraints on a completion's text. Every kind becomes a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from splitfire.errors import RequestError
from splitfire.grammar.gbnf import GbnfError, gbnf_to_lark
from splitfire.grammar.normalisation import Inexact, normalise

MAX_GRAMMAR_BYTES = 256 << 10
MAX_COMPILE_CPU_S = 2.0
# Between two JSON tokens: at most one space. Small models loop on unbounded whitespace, and an indent misleads them:
# after most of one, the likeliest allowed token is often " -", which starts a number that they never meant.
_JSON_OPTIONS = {"whitespace_pattern": " ", "coerce_one_of": True}
_LARK_START = re.compile(r"^[ \t]*+\??start[ \t]*+:(?!:=)", re.MULTILINE)


@dataclass(frozen=True)
class Constraint:
    """A constraint on a completion's text.

    Making one checks only its size. The gateway compiles it before any worker sees it.
    """

    expression: str  # the right side of a rule, so it can be a part of another grammar
    field: str  # what the client called it
    unenforced: tuple[str, ...] = ()  # the JSON Schema keywords that the grammar leaves unchecked, sorted

    def __post_init__(self) -> None:
        try:
            size_bytes = len(self.expression.encode())
        except UnicodeEncodeError:
            raise RequestError(f"{self.field} is not valid Unicode", field=self.field) from None
        if size_bytes > MAX_GRAMMAR_BYTES:
            raise _too_large(self.field)

    @property
    def grammar(self) -> str:
        return f"start: {self.expression}\n"

    @classmethod
    def json_object(cls, field: str) -> Self:
        return cls.json_schema({"type": "object"}, field)

    @classmethod
    def json_schema(cls, schema: Any, field: str, *, strict: bool = False) -> Self:
        """Takes the schema parsed, or as text. With `strict`, a keyword that cannot be enforced is an error.

        The schema's own options for llguidance are dropped: some would loosen it.
        """
        try:
            if isinstance(schema, str):
                if len(schema) > MAX_GRAMMAR_BYTES:
                    raise _too_large(field)
                schema = json.loads(schema)
            if not isinstance(schema, dict):
                raise RequestError(f"{field} must be a JSON schema, which is an object", field=field)
            # This checks its size before it is walked, and makes a copy.
            schema = json.loads(cls(_json_text(schema), field).expression)
            unenforced = tuple(sorted(normalise(schema)))
            if strict and unenforced:
                raise not_enforceable(field, unenforced)
            return cls("%json " + _json_text(schema | {"x-guidance": _JSON_OPTIONS}), field, unenforced)
        except Inexact as error:
            raise RequestError(f"{field} cannot be used: {error}", field=field) from None
        except RecursionError:
            raise RequestError(f"{field} is nested too deeply", field=field) from None
        except ValueError as error:
            raise RequestError(f"{field} is not valid JSON: {error}", field=field) from None

    @classmethod
    def regex(cls, pattern: str, field: str) -> Self:
        """Returns the constraint that the whole completion matches `pattern`.

        As in JSON Schema, `\\d` and `\\w` are ASCII.
        """
        from llguidance import regex_to_lark  # most requests never need the library

        checked = cls(pattern, field).expression
        if (len(checked) - len(checked.rstrip("\\"))) % 2:
            raise RequestError(f"{field} ends with a backslash that escapes nothing", field=field)
        return cls(f"/{regex_to_lark(checked, 'dw')}/", field)

    @classmethod
    def choice(cls, options: Sequence[str], field: str) -> Self:
        if not options:
            raise RequestError(f"{field} must not be empty", field=field)
        if len(options) + sum(map(len, options)) > MAX_GRAMMAR_BYTES:
            raise _too_large(field)
        # As one terminal: a rule's alternatives are limited to a few thousand.
        return cls.lark(f"start: CHOICE\nCHOICE: {' | '.join(map(literal, options))}", field)

    @classmethod
    def gbnf(cls, text: str, field: str) -> Self:
        """Returns the constraint of a grammar in llama.cpp's GBNF. As in vLLM, one with a `start:` rule is Lark."""
        checked = cls(text, field).expression
        if _LARK_START.search(checked):
            return cls.lark(checked, field)
        try:
            return cls.lark(gbnf_to_lark(checked), field)
        except GbnfError as error:
            raise RequestError(f"{field} is not a valid GBNF grammar: {error}", field=field) from None

    @classmethod
    def lark(cls, grammar: str, field: str) -> Self:
        """Returns the constraint of a whole Lark grammar, with a `start` rule.

        Its rules' names have their own scope.
        """
        return cls(f"%lark {{\n{grammar}\n}}", field)


ConstraintKind = Literal["json", "json_object", "regex", "choice", "grammar"]


@dataclass(frozen=True)
class ConstraintSpec:
    """A constraint as a client wrote it. Building it can take tenths of a second, so that is not done in parsing."""

    kind: ConstraintKind
    value: Any
    field: str
    strict: bool = False  # of a JSON schema

    def build(self) -> Constraint:
        match self.kind:
            case "json":
                return Constraint.json_schema(self.value, self.field, strict=self.strict)
            case "json_object":
                return Constraint.json_object(self.field)
            case "regex":
                return Constraint.regex(self.value, self.field)
            case "choice":
                return Constraint.choice(self.value, self.field)
            case "grammar":
                return Constraint.gbnf(self.value, self.field)


def literal(text: str) -> str:
    """Returns `text` as a string literal of the grammar."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def not_enforceable(field: str, keywords: Iterable[str], subject: str = "") -> RequestError:
    """Returns the error for a strict schema with keywords that its grammar would not enforce."""
    message = f"{subject or field} is strict, but these keywords cannot be enforced: {', '.join(sorted(keywords))}"
    return RequestError(f"{message}. Remove them, or set strict to false", field=field)


def _json_text(schema: dict[str, Any]) -> str:
    return json.dumps(schema, ensure_ascii=False, allow_nan=False, separators=(",", ":"))


def _too_large(field: str) -> RequestError:
    return RequestError(f"{field} is too large: the limit is {MAX_GRAMMAR_BYTES >> 10} KiB", field=field)
