"""Template quirks: what particular published templates need of their inputs, and that no probe can find out."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from splitfire.chat.reasoning import nearest_efforts
from splitfire.chat.template import ChatTemplate, Message
from splitfire.chat.tools.calls import Tool
from splitfire.chat.tools.literals import to_json
from splitfire.grammar.schemas import map_schemas, members

Variables = Mapping[str, Any]


class Quirks:
    """Adapts the inputs of one template. This class is for those that need nothing."""

    signs: tuple[str, ...] = ()  # a template that has all these strings has these quirks

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    def message(self, message: Message) -> Message:
        return message

    def tool(self, tool: Tool) -> Tool:
        return tool

    def variables(self, variables: Variables) -> Variables:
        return variables

    def missing_generation_prompt(self, prompt: str, variables: Variables) -> str:
        """Returns what the template should have added to `prompt` to open the model's turn."""
        return ""


class _GptOss(Quirks):
    signs = ("<|channel|>analysis<|message|>", "thinking")
    _EFFORTS = ("low", "medium", "high")

    def message(self, message: Message) -> Message:
        """Gives the reasoning as `thinking`. Beside calls, the template refuses that with any text, even a space."""
        if not (thinking := message.get("reasoning_content")):
            return message
        content = message["content"]
        return {**message, "thinking": thinking, "content": content if content and content.strip() else ""}

    def tool(self, tool: Tool) -> Tool:
        """Gives the default of an `enum` or a `oneOf` as a string, since the template fails on any other type."""
        listed = members(dict(tool.schema), "properties")
        changed = {
            key: {**each, "default": to_json(each["default"])}
            for key, each in listed.items()
            if isinstance(each, dict)
            and (each.get("enum") or each.get("oneOf"))
            and not isinstance(each.get("default", ""), str)
        }
        return replace(tool, parameters={**tool.schema, "properties": listed | changed}) if changed else tool

    def variables(self, variables: Variables) -> Variables:
        """Gives the nearest effort that the model knows. The template takes any, and cannot turn thinking off."""
        effort = variables.get("reasoning_effort", "none" if variables.get("enable_thinking") is False else None)
        nearest = next((each for each in nearest_efforts(effort) if each in self._EFFORTS), None)
        return {**variables, "reasoning_effort": nearest} if nearest else variables


class _Gemma4(Quirks):
    signs = ("<|turn>", "<|tool_call>")
    _KEYWORDS = frozenset(("description", "type", "properties", "required", "nullable"))

    def message(self, message: Message) -> Message:
        """Names a result, for the case that its id is no call's: the template then fails on one with no name."""
        return {"name": "unknown", **message} if message["role"] == "tool" else message

    def tool(self, tool: Tool) -> Tool:
        """Disguises the parameters that are named as keywords of a schema, since the template would leave them out."""

        def disguise(schema: dict[str, Any]) -> None:
            if listed := members(schema, "properties"):
                schema["properties"] = {
                    _Unequal(key) if key in self._KEYWORDS else key: each for key, each in listed.items()
                }

        return replace(tool, parameters=map_schemas(tool.parameters, disguise))

    def missing_generation_prompt(self, prompt: str, variables: Variables) -> str:
        """After results, the template shows the text that came with their calls, ends the turn, and opens none."""
        if not prompt.endswith("<turn|>\n"):
            return ""
        chat = [{"role": "user", "content": "Hi"}]
        closed, opened = (
            self._template.render(chat, add_generation_prompt=generates, variables=variables)
            for generates in (False, True)
        )
        return opened.removeprefix(closed)


class _Unequal(str):
    """A string that a template finds in no list."""

    __slots__ = ()
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other


class _MistralReasoning(Quirks):
    signs = ("[THINK]", "block['thinking']")

    def message(self, message: Message) -> Message:
        """Gives the reasoning as a part of the content, which is the only place where the template looks for it."""
        if not (thinking := message.get("reasoning_content")):
            return message
        parts = [{"type": "thinking", "thinking": thinking}, {"type": "text", "text": message["content"] or ""}]
        return {**message, "content": parts}


def find_quirks(template: ChatTemplate) -> Quirks:
    kinds = (_GptOss, _Gemma4, _MistralReasoning, Quirks)
    return next(kind for kind in kinds if all(sign in template.source for sign in kind.signs))(template)
