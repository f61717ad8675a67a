"""Parses and writes the arguments of GLM's tool calls, which are pairs of `<arg_key>` and `<arg_value>`.

As in Qwen's XML, a string has no quotes and no escapes. So the schema gives each value its type, and a closing tag ends
a value only if another pair or the call's end follows.
"""

import re
from collections.abc import Mapping
from typing import Any

from splitfire.chat.cursor import Step
from splitfire.chat.tools.formats import ARG_KEY, ARG_KEY_END, ARG_VALUE, ARG_VALUE_END, KEY_CHARS, PAIRS_END, Slot
from splitfire.chat.tools.literals import to_json
from splitfire.chat.tools.values import ParameterType, properties
from splitfire.chat.tools.xml_arguments import TextValue, XmlArguments

_KEY = re.compile(KEY_CHARS[Slot.PAIRS] + "*")


class PairArguments(XmlArguments):
    """A parser of one call's pairs, up to and including `</tool_call>`. Only that tag shows that none was cut off."""

    _closing = ARG_VALUE_END
    _followers = (ARG_KEY, PAIRS_END)

    def read(self) -> Step[None]:
        cursor, separator = self._cursor, ""
        while not (yield from cursor.accept_word(PAIRS_END)):
            yield from cursor.expect(ARG_KEY)
            key = yield from cursor.span(_KEY)
            yield from cursor.expect(ARG_KEY_END)
            yield from cursor.expect(ARG_VALUE)
            key = key if self._constrained or key in properties(self._schema) else key.strip()
            self._write(f"{separator}{to_json(key)}: ")
            separator = ", "
            kind = ParameterType(key, self._schema, constrained=self._constrained)
            if not (kind.is_literal((yield from cursor.peek())) and (yield from self._read_literal())):
                yield from self._read_value(TextValue(kind, self._write, drops_last_break=False))

    def _read_value(self, value: TextValue) -> Step[None]:
        cursor = self._cursor
        while True:
            tag = yield from cursor.copy_until((ARG_VALUE_END,), value.add)
            start = cursor.position
            cursor.at += len(tag)
            if (yield from cursor.is_next(self._followers)):
                break
            value.add(cursor.since(start))
        value.flush()


def write_pairs(arguments: Mapping[str, Any], after_tag: str) -> str:
    texts = {key: value if isinstance(value, str) else to_json(value) for key, value in arguments.items()}
    pairs = (
        f"{ARG_KEY}{key}{ARG_KEY_END}{after_tag}{ARG_VALUE}{text}{ARG_VALUE_END}{after_tag}"
        for key, text in texts.items()
    )
    return "".join(pairs) + PAIRS_END
