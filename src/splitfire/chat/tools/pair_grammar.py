"""The grammar of the arguments of GLM's tool calls. As in Qwen's XML, it holds them one parameter at a time."""

from typing import Any

from splitfire.chat.tools.calls import Schema
from splitfire.chat.tools.formats import ARG_KEY, ARG_KEY_END, ARG_VALUE, ARG_VALUE_END, KEY_CHARS, PAIRS_END, Slot
from splitfire.chat.tools.grammar import Rules, Symbol, without
from splitfire.chat.tools.values import plain_string


class PairRules(Rules):
    def _arguments_of(self, slot: Slot, name: str, schema: Schema) -> Symbol:
        return Symbol(f"{self._parameters(slot, name, schema, '')} {self._sequence([PAIRS_END])}")

    def _parameter(self, slot: Slot, key: str, schema: Any, root: Schema) -> str:
        if plain := plain_string(schema, root):
            value = self._up_to(ARG_VALUE_END, self._plain_text(key, plain, ARG_VALUE_END))
        else:
            value = Symbol(self._sequence([self._part(schema, root), ARG_VALUE_END]))
        return self._pair([key, ARG_KEY_END], value)

    def _any_parameters(self, slot: Slot) -> str:
        key = self._up_to(ARG_KEY_END, f"/{KEY_CHARS[slot]}+/")
        return self.add(self._pair([key], self._up_to(ARG_VALUE_END, without([ARG_VALUE_END])))) + "*"

    def _pair(self, key: list[str], value: Symbol) -> str:
        """Returns the rule for a pair, given its key and its value, each with its closing tag."""
        gap = self._format.after_tag
        return self._sequence([ARG_KEY, *key, gap, ARG_VALUE, value, gap])

    def _up_to(self, tag: str, text: str) -> Symbol:
        return Symbol(self._text_then(self.add(text, terminal=True), tag))
