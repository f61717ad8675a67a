"""Translates a JSON Schema `pattern` for llguidance, whose regular expressions have no look-around or back-references.

Patterns come in JavaScript's dialect from zod, and in Rust's or Python's from pydantic.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

_ANY_CHAR = "(?s:.)"
_TOKEN = re.compile(
    r"""(?P<flags> \(\?[a-zA-Z-]++\) )
    | (?P<backreference> \\[1-9][0-9]*+ | \\k<\w++> | \(\?P=\w++\) )
    | (?P<lookaround> \(\?<?[=!] )
    | (?P<group> \( (?: \?P?<\w++> | \?[a-zA-Z-]*+: )? )
    | (?P<close> \) ) | (?P<bar> \| )
    | (?P<start> \^ | \\A ) | (?P<end> \$ | \\[zZ] ) | (?P<boundary> \\[bB] )
    | (?P<quantifier> (?: [*+?] | \{ (?: [0-9]++ (?:,[0-9]*+)? | ,[0-9]++ ) \} ) \?? )
    | (?P<set> \[\^\] | \[ \^?+ \]?+ (?: \\. | \[ (?: \\. | [^][\\] )++ \] | [^][\\] )*+ \] )
    | (?P<flat_set> \[ (?: \\. | [^]\\] )*+ \] )
    | (?P<char> \\ (?: [pPxu]\{[\w=: -]++\} | [pP]. | x.. | u.... | . ) | . )""",
    re.VERBOSE | re.DOTALL,
)
_RESPELLED = {"[^]": _ANY_CHAR, "{": r"\{", "}": r"\}", r"\<": "<", r"\>": ">", r"\0": r"\x00"}
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")  # JavaScript matches the halves of a character one by one
_ZERO_WIDTH = ("flags", "lookaround", "start", "end", "boundary")
_MAX_NEGATED_CHARS = 32
_MAX_CHARS = 16 << 10  # this work shares the GIL with the gateway's event loop


class Translation(NamedTuple):
    patterns: list[str]  # a string must match them all
    exact: bool  # otherwise they also match strings that the original does not


@dataclass
class _Item:
    kind: str  # the name of a group in `_TOKEN`
    text: str
    branches: list[list["_Item"]] = field(default_factory=list)  # of a group or a look-around
    quantifier: str = ""


class PatternTranslator:
    """Translates the patterns of one schema. Past a limit on their total length, it leaves them as they are."""

    def __init__(self) -> None:
        self._known: dict[str, Translation] = {}
        self._chars = 0

    def translate(self, pattern: str) -> Translation:
        """Leaves out what cannot be expressed. A malformed pattern is left for llguidance to name."""
        if pattern not in self._known:
            self._chars += len(pattern)
            self._known[pattern] = _translate(pattern) if self._chars <= _MAX_CHARS else Translation([pattern], True)
        return self._known[pattern]

    def as_one(self, pattern: object) -> str | None:
        """Returns the translation if it is exact and a single pattern, as the name of a property needs."""
        patterns, exact = self.translate(pattern) if isinstance(pattern, str) else ([], False)
        return patterns[0] if exact and len(patterns) == 1 else None


def _translate(pattern: str) -> Translation:
    if _SURROGATE.search(pattern):
        return Translation([], exact=False)
    try:
        branches = _parse(_TOKEN.finditer(pattern), nested=False)
    except ValueError:
        return Translation([pattern], exact=True)
    writer = _Writer()
    conditions = writer.take_lookaheads(branches[0]) if len(branches) == 1 else []
    return Translation([writer.write(branches, at_start=True, at_end=True), *conditions], writer.exact)


def _parse(tokens: Iterator[re.Match[str]], *, nested: bool) -> list[list[_Item]]:
    """Returns the alternatives up to the end of the group or the pattern. Raises ValueError if it is malformed."""
    branches: list[list[_Item]] = [[]]
    for token in tokens:
        kind, text = str(token.lastgroup), token[0]
        if kind == "close" and nested:
            return branches
        if kind == "close" or text == "[" or (kind == "quantifier" and not _can_repeat(branches[-1])):
            raise ValueError
        if kind == "bar":
            branches.append([])
        elif kind == "quantifier":
            branches[-1][-1].quantifier = text.replace("{,", "{0,")
        elif kind == "flat_set":  # Rust would take a bracket in it for the start of a nested set
            inner = re.sub(r"(\\.)|\[", lambda match: match[1] or r"\[", text[1:])
            branches[-1].append(_Item("set", "[" + inner))
        elif not (kind == "end" and branches[-1] and branches[-1][-1].kind == "end"):
            inside = _parse(tokens, nested=True) if kind in ("group", "lookaround") else []
            branches[-1].append(_Item(kind, _RESPELLED.get(text, text), inside))
    if nested:
        raise ValueError
    return branches


def _can_repeat(items: list[_Item]) -> bool:
    return bool(items) and not items[-1].quantifier


class _Writer:
    def __init__(self) -> None:
        self.exact = True

    def take_lookaheads(self, items: list[_Item]) -> list[str]:
        """Removes the look-aheads that follow a leading `^`, and returns a pattern of its own for each."""
        conditions: list[str] = []
        if items and items[0].kind == "start":
            for item in items[1:]:
                if item.text == "(?=":
                    conditions.append(f"^(?:{self.write(item.branches, at_start=True, at_end=True)})")
                elif item.text == "(?!" and all(negations := list(map(_negated, item.branches))):
                    conditions += negations
                else:
                    break
                item.kind, item.text = "flags", ""  # now it stands for nothing
        return conditions

    def write(self, branches: list[list[_Item]], *, at_start: bool, at_end: bool) -> str:
        """Writes alternatives. llguidance takes an anchor only where nothing can be matched outside it."""
        written = []
        for items in branches:
            wide = [at for at, item in enumerate(items) if item.kind not in _ZERO_WIDTH]
            first, last = (wide[0], wide[-1]) if wide else (len(items), -1)
            first = next((at for at, item in enumerate(items[:first]) if item.kind == "end"), first)
            parts = (self._item(item, at_start and at <= first, at_end and at >= last) for at, item in enumerate(items))
            written.append("".join(parts))
        return "|".join(dict.fromkeys(written))  # llguidance refuses `a$|a$`

    def _item(self, item: _Item, at_start: bool, at_end: bool) -> str:
        once = not item.quantifier
        if item.kind == "group":
            inside = self.write(item.branches, at_start=at_start and once, at_end=at_end and once)
            return f"{item.text}{inside}){item.quantifier}"
        if item.kind in ("char", "set", "flags"):
            return item.text + item.quantifier
        if once and ((item.kind == "start" and at_start) or (item.kind == "end" and at_end)):
            return "^" if item.kind == "start" else "$"
        self.exact = False
        return f"{_ANY_CHAR}*" if item.kind == "backreference" else ""


def _negated(items: list[_Item]) -> str:
    """Returns a pattern for the strings whose start does not match `items`, or nothing if that is not simple."""
    items = items[1:] if items and items[0].kind == "start" else items
    to_end = bool(items) and items[-1].kind == "end"
    anywhere = bool(items) and not to_end and (items[0].text, items[0].quantifier) == (".", "*")
    items = items[anywhere : len(items) - to_end]
    if len(items) > _MAX_NEGATED_CHARS or any(
        item.kind not in ("char", "set") or item.text in (".", _ANY_CHAR) for item in items
    ):
        return ""
    chars = [re.escape(item.text) if len(item.text) == 1 else item.text for item in items]
    quantifiers = "".join(item.quantifier for item in items)
    if to_end and len(chars) == 1 and quantifiers == "*":
        return f"[^{chars[0]}]"
    if quantifiers:
        return ""
    if not anywhere:
        differing = [f"^{''.join(chars[:at])}(?:$|[^{char}])" for at, char in enumerate(chars)]
        return "|".join(differing + [f"^{''.join(chars)}{_ANY_CHAR}"] * to_end)
    if len(chars) == 1:
        return f"^[^{chars[0]}]*$"
    return "^(?:[^{0}]|{0}[^{0}])*{0}?$".format(*chars) if len(chars) == 2 and chars[0] == chars[1] else ""
