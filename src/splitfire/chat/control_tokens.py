"""Keeps the control tokens that a client spells from becoming real ones, by putting a BREAK into them."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from splitfire.chat.template import Message
from splitfire.chat.tools.calls import Tool
from splitfire.tokenizer.spellings import BREAK, any_of, unescape_breaks
from splitfire.tokenizer.tokenizer import Tokenizer

Escape = Callable[[str], str]

# What these roles write may hold the markers of reasoning and of tool calls, which stay inside one turn.
_ROLES_WITH_MARKERS = ("system", "developer", "assistant")
_TEXT_FIELDS = ("content", "reasoning_content")
_BARRED = re.compile(r"<[|\uff5c].+[|\uff5c]>")
_TAG = re.compile(r"[^\w\s].*\w.*[^\w\s]")


class ControlTokens:
    """The added tokens that give a chat its structure.

    These are the special ones, those spelled `<|so|>`, and tags that the template or a parser knows, such as Qwen's
    `<tool_response>`. Other added tokens are words like any other.
    """

    def __init__(self, tokenizer: Tokenizer, template_source: str, markers: Collection[str]) -> None:
        """`markers` are the tokens that system and assistant messages may hold."""
        control = {
            token: token_id
            for token, token_id in tokenizer.added_ids.items()
            if token_id in tokenizer.special_ids
            or _BARRED.fullmatch(token)
            or (_TAG.fullmatch(token) and (token in markers or token in template_source))
        }
        self.ids = frozenset(control.values())
        self._markers = frozenset(control.keys() & markers)
        self._any = re.compile(any_of(control))
        self._marker = re.compile(f"({any_of(self._markers)})")
        self._openers = "".join({token[0] for token in control if not token[0].isalnum()})
        self._first_word = re.compile(rf"[^\w{re.escape(self._openers)}]*+(\w++)")
        self._first_words = {word[0] for token in control if (word := re.search(r"\w+", token))}

    def count(self, text: str) -> Counter[str]:
        """Counts the control tokens in `text` that no BREAK interrupts."""
        return Counter(self._any.findall(text))

    def escape(self, text: str) -> str:
        """Breaks every control token."""
        return self._break_tokens(text, ())

    def escape_but_markers(self, text: str) -> str:
        return self._break_tokens(text, self._markers)

    def isolate(self, text: str) -> str:
        """Breaks all that could become part of a control token, whatever a template joins to it or cuts out of it."""
        return _changed(text, self._break_first_word(self._break_openers(text)))

    def isolate_but_markers(self, text: str) -> str:
        parts = self._marker.split(text)
        parts[::2] = map(self._break_openers, parts[::2])
        return _changed(text, self._break_first_word("".join(parts)))

    def _break_tokens(self, text: str, kept: Collection[str]) -> str:
        return _changed(
            text, self._any.sub(lambda token: token[0] if token[0] in kept else _break_at(token[0], 1), text)
        )

    def _break_openers(self, text: str) -> str:
        for opener in self._openers:
            text = text.replace(opener, opener + BREAK)
        return text

    def _break_first_word(self, text: str) -> str:
        """Breaks the text's first word if an opening bracket before it would start a control token.

        A template may write a token's opening bracket itself, as one does that puts a schema's keys in tags.
        """
        match = self._first_word.match(text)
        return _break_at(text, match.start(1) + 1) if match and match[1] in self._first_words else text


def _break_at(text: str, position: int) -> str:
    return text[:position] + BREAK + text[position:]


def _changed(text: str, broken: str) -> str:
    return text if len(broken) == len(text) else _Broken(broken)


class _Broken(str):
    """A string that keeps its BREAKs when a template prints the list or dict that holds it."""

    __slots__ = ()

    def __repr__(self) -> str:
        return unescape_breaks(super().__repr__())


def escape_messages(messages: Sequence[Message], escape: Escape, escape_but_markers: Escape) -> list[Message]:
    """Escapes every string that a client chose, but the role, which is checked against the template's."""

    def escape_field(role: str, key: str, value: Any) -> Any:
        if key == "role":
            return value
        if key == "tool_calls":
            return [_escape_call(call, escape) for call in value]
        return escape_json(value, escape_but_markers if role in _ROLES_WITH_MARKERS and key in _TEXT_FIELDS else escape)

    return [{key: escape_field(turn["role"], key, value) for key, value in turn.items()} for turn in messages]


def _escape_call(call: Mapping[str, Any], escape: Escape) -> dict[str, Any]:
    function = {key: escape_json(value, escape) for key, value in call["function"].items()}
    return {**call, "id": escape(call["id"]), "function": function}


def escape_tools(tools: Sequence[Tool], escape: Escape) -> list[Tool]:
    fields = ("name", "description", "parameters")
    return [replace(tool, **{name: escape_json(getattr(tool, name), escape) for name in fields}) for tool in tools]


def escape_json(value: Any, escape: Escape) -> Any:
    """Escapes each string in a JSON value, keys included."""
    if isinstance(value, str):
        return escape(value)
    if isinstance(value, dict):
        return {escape(key): escape_json(item, escape) for key, item in value.items()}
    if isinstance(value, list):
        return [escape_json(item, escape) for item in value]
    return value
