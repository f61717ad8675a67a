"""Grammars for completions in the Harmony format. They leave the reasoning free, and hold the last message."""

from collections.abc import Mapping, Sequence
from functools import cached_property

from splitfire.chat.harmony import ANALYSIS, CHANNEL, COMMENTARY, CONSTRAIN, END, FINAL, FUNCTIONS, MESSAGE, ROLE, START
from splitfire.chat.reasoning import Reasoning
from splitfire.chat.tools.calls import ToolUse
from splitfire.chat.tools.formats import Format
from splitfire.chat.tools.grammar import Rules, Symbol, without
from splitfire.grammar.constraints import Constraint

# What the models write between a header's channel or recipient and its `<|message|>`.
_CONTENT_TYPES = ((), (" json",), (" ", CONSTRAIN, "json"), (CONSTRAIN, "json"))


class HarmonyRules(Rules):
    """The rules of a Harmony completion. A call ends the model's turn, so there is at most one."""

    def __init__(
        self, format: Format, special_ids: Mapping[str, int], variants: Sequence[Format], *, continues: bool
    ) -> None:
        """`continues` says that the prompt ends in the middle of an answer."""
        super().__init__(format, special_ids, variants)
        self._continues = continues

    def reasoning_block(self, reasoning: Reasoning) -> str:
        """Allows one message of reasoning: a model that is kept from its answer could write any number of them."""
        return f"({self._sequence([START, ROLE])})? {self._free_message(ANALYSIS)}?"

    def answer(self, content: Constraint) -> str:
        return self._final(self.add(content.expression))

    def free_text(self, reasoning: Reasoning | None) -> Symbol:
        return self._text

    def calls(self, use: ToolUse, text: Symbol | None) -> list[str]:
        call = self._any_call(use)
        if self._continues:
            ending = f"{self._text_then(text, END) if text else self._sequence([END])} {self._sequence([START, ROLE])}"
            return [f"{ending} {call}", *filter(None, [text])]
        if not text:
            return [call]
        return [f"({self._free_message(COMMENTARY)} | {self._free_message(ANALYSIS)})* ({self._final(text)} | {call})"]

    def _any_call(self, use: ToolUse) -> Symbol:
        """Returns the rule for a call, whose recipient may stand before its channel or after it."""
        recipient, channels = f" to={FUNCTIONS}", (COMMENTARY, ANALYSIS)
        channel = self.add(" | ".join(self._sequence([CHANNEL, each]) for each in channels))
        arguments = {
            name: self.add(f"{self._header_end} {self._json(schema)}")
            for name, schema in self._schemas(use, [self._format]).items()
        }
        after = " | ".join(self._sequence([name, rest]) for name, rest in arguments.items())
        before = " | ".join(self._sequence([name, channel, rest]) for name, rest in arguments.items())
        openings = " | ".join(self._sequence([CHANNEL, each + recipient]) for each in channels)
        return self.add(f"({openings}) ({after}) | {self._sequence([recipient])} ({before})")

    def _final(self, body: Symbol) -> str:
        return body if self._continues else self._sequence([CHANNEL, FINAL, self._header_end, body])

    def _free_message(self, channel: str) -> Symbol:
        """Returns the rule for a message of any text, with the start of the next one."""
        body = Symbol(self._text_then(self._text, END))
        return self.add(self._sequence([CHANNEL, channel, MESSAGE, body, START, ROLE]))

    @cached_property
    def _header_end(self) -> Symbol:
        return self.add(" | ".join(self._sequence([*each, MESSAGE]) for each in _CONTENT_TYPES))

    @cached_property
    def _text(self) -> Symbol:
        return self.add(without([END, START, CHANNEL]), terminal=True)
