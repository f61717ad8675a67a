"""Translates llama.cpp's GBNF into llguidance's dialect of Lark.

GBNF has no lexer, while llguidance's is greedy: `[a-z]+ "x"` as two terminals could never end. So every rule that is
not recursive becomes one terminal, which is exact. llguidance's translator keeps the root apart, and misreads escapes.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

_TOKEN = re.compile(
    r"""(?:\s+|\#[^\r\n]*)++
    | (?P<rule>[\w-]++)\s*+::= | (?P<name>[\w-]+)
    | "(?P<string>(?:[^"\\]|\\.)*+)" | \[(?P<set>(?:[^]\\]|\\.)*+)\]
    | (?P<repeat>[*+?]|\{\s*\d{1,9}\s*(?:,\s*\d{0,9}\s*)?\}) | (?P<symbol>[()|.]) | (?P<other>.)""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|.", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"} | {each: each for each in '\\"[]-'}
_MAX_DEPTH = 100


class GbnfError(Exception):
    """The text is no GBNF grammar, or uses a feature that has no translation."""


class _Reference(str):
    """A rule's name in a rule's body. It gets its Lark name once it is known which rules are terminals."""

    __slots__ = ()


def gbnf_to_lark(text: str) -> str:
    """Returns a Lark grammar of the same language. Raises GbnfError."""
    rules = _parse(text.removeprefix("\ufeff"))
    if "root" not in rules:
        raise GbnfError("it has no rule named root")
    graph = {name: {str(part) for part in body if isinstance(part, _Reference)} for name, body in rules.items()}
    if missing := set().union(*graph.values()) - rules.keys():
        raise GbnfError(f"the rule {min(missing)[:40]} is not defined")
    terminals = set(_not_recursive(graph))
    names = {name: f"{'T' if name in terminals else 'r'}{at}" for at, name in enumerate(rules)}
    lines = [f"start: {names['root']}"]
    for name, body in rules.items():
        parts = [names[part] if isinstance(part, _Reference) else part for part in body]
        lines.append(f"{names[name]}: {' '.join(parts)}")
    return "\n".join(lines)


def _not_recursive(graph: dict[str, set[str]]) -> Iterator[str]:
    """Yields the rules from which no cycle of references can be reached."""
    sorter = TopologicalSorter(graph)
    with suppress(CycleError):  # the sorter still gives every rule that no cycle blocks
        sorter.prepare()
    while ready := sorter.get_ready():
        yield from ready
        sorter.done(*ready)


def _parse(text: str) -> dict[str, list[str]]:
    """Returns each rule's body as a list of pieces of Lark."""
    rules: dict[str, list[str]] = {}
    parts: list[str] | None = None
    groups: list[int] = []  # where each open parenthesis is in `parts`
    item: int | None = None  # where the last item starts, if one may be repeated
    previous, repeats = "", 0
    for token in _TOKEN.finditer(text):
        if not (kind := token.lastgroup):
            continue
        value = token[kind]
        try:
            if kind == "rule" and not groups:
                _end_alternative(parts)
                parts, item = [], None
                rules[value] = parts  # as in llama.cpp, the last definition wins
            elif parts is None or kind in ("rule", "other"):
                raise GbnfError("tokens in angle brackets are not supported" if value in "<!" else "unexpected text")
            elif kind == "repeat":
                if item is None:
                    raise GbnfError("nothing to repeat")
                if (repeats := repeats + 1 if kind == previous else 1) > _MAX_DEPTH:
                    raise GbnfError("it is nested too deeply")
                _repeat(parts, item, "".join(value.split()))
            elif kind != "symbol" or value == ".":
                item = len(parts)
                parts.append(_Reference(value) if kind == "name" else _terminal(kind, value))
            elif value == "(":
                if len(groups) == _MAX_DEPTH:
                    raise GbnfError("it is nested too deeply")
                groups.append(len(parts))
                parts.append(value)
                item = None
            elif value == ")" and not groups:
                raise GbnfError("unexpected text")
            else:
                _end_alternative(parts)
                parts.append(value)
                item = groups.pop() if value == ")" else None
        except GbnfError as error:
            line = text.count("\n", 0, token.start()) + 1
            raise GbnfError(f"line {line}, at {text[token.start() : token.start() + 20]!r}: {error}") from None
        previous = kind
    if groups:
        raise GbnfError("a parenthesis is not closed")
    _end_alternative(parts)
    return rules


def _end_alternative(parts: list[str] | None) -> None:
    if parts is not None and (not parts or parts[-1] in ("(", "|")):
        parts.append('""')


def _repeat(parts: list[str], item: int, operator: str) -> None:
    """Repeats the item that starts at `parts[item]`. A repeated set stays one lexeme, since that is far faster."""
    if parts[item].startswith("/"):
        parts[item] = f"/(?:{parts[item][1:-1]}){operator}/"
    else:
        parts.insert(item, "(")
        parts.append((operator if "," in operator or len(operator) == 1 else operator[:-1] + "," + operator[1:]) + ")")


def _terminal(kind: str, value: str) -> str:
    if kind == "symbol":
        return "/(?s:.)/"
    if kind == "string":
        return f"/{''.join(map(_regex_character, _CHARACTER.findall(value)))}/" if value else '""'
    negated = value.startswith("^")
    characters, ranges, at = _CHARACTER.findall(value[negated:]), [], 0
    while at < len(characters):
        is_range = at + 2 < len(characters) and characters[at + 1] == "-"
        ranges.append("-".join(map(_regex_character, characters[at : at + 1 + 2 * is_range : 2])))
        at += 1 + 2 * is_range
    if not ranges:
        raise GbnfError("the set is empty")
    return f"/[{'^' * negated}{''.join(ranges)}]/"


def _regex_character(spelling: str) -> str:
    if len(spelling) > 2:
        code = int(spelling[2:], 16)
    elif len(spelling) == 2 and spelling[1] not in _ESCAPES:
        raise GbnfError(f"unknown escape {spelling!r}")
    else:
        code = ord(_ESCAPES[spelling[1]] if len(spelling) == 2 else spelling)
    if code > 0x10FFFF or 0xD800 <= code < 0xE000:
        raise GbnfError(f"{spelling!r} is no character")
    return chr(code) if chr(code).isalnum() else f"\\x{{{code:x}}}"
