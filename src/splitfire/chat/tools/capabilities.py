"""Template capabilities: what a chat template can show. Templates do not say, so each is tried on small chats."""

from dataclasses import dataclass
from itertools import product
from typing import Any

from splitfire.chat.template import ChatTemplate, Message
from splitfire.chat.tools.calls import Tool
from splitfire.chat.tools.literals import to_json
from splitfire.errors import RequestError

_USER = {"role": "user", "content": "Hi"}
PROBE_TOOL = Tool(
    "probe_tool", "A tool.", {"type": "object", "properties": {"key": {"type": "string", "description": "A."}}}
)


@dataclass(frozen=True)
class TemplateCapabilities:
    shows_system: bool
    shows_tools: bool = False
    shows_calls: bool = False
    shows_results: bool = False
    shows_parallel_calls: bool = True
    string_arguments: bool = False
    null_content: bool = False  # it shows a message's calls only if the content is null
    shows_result_ids: bool = False  # so results need not be in the order of their calls


def probe_capabilities(template: ChatTemplate, *, trust_tools: bool) -> TemplateCapabilities:
    """Finds what a template does with tools, calls and results.

    A template that shows calls in a format that we cannot read is not trusted: the model would imitate it.
    """

    def render(*messages: Message) -> str:
        try:
            return template.render(messages, tools=[PROBE_TOOL.definition()])
        except RequestError:
            return ""

    shows_system = "probe_system" in render({"role": "system", "content": "probe_system"}, _USER)
    if not trust_tools:
        return TemplateCapabilities(shows_system)
    shows_tools = PROBE_TOOL.name in render(_USER)
    for null_content, string_arguments in product((False, True), repeat=2):
        text = render(_USER, *_calls_and_results(1, null_content, string_arguments))
        # A template that wants a string prints an object as Python does.
        if "probe_value_0" in text and "{'key'" not in text:
            parallel = "probe_value_1" in render(_USER, *_calls_and_results(2, null_content, string_arguments))
            results, ids = "probe_result" in text, text.count(_call_id(0)) > 1
            return TemplateCapabilities(
                shows_system, shows_tools, True, results, parallel, string_arguments, null_content, ids
            )
    text = render(_USER, {"role": "assistant", "content": "a"}, {"role": "tool", "content": "probe_result"})
    return TemplateCapabilities(shows_system, shows_tools, shows_results=shows_tools and "probe_result" in text)


def _call_id(number: int) -> str:
    return f"probe{number:04d}"  # Mistral's templates want 9 characters


def _calls_and_results(calls: int, null_content: bool, string_arguments: bool) -> list[Message]:
    made: list[dict[str, Any]] = []
    for number in range(calls):
        arguments = {"key": f"probe_value_{number}"}
        function = {"name": PROBE_TOOL.name, "arguments": to_json(arguments) if string_arguments else arguments}
        made.append({"id": _call_id(number), "type": "function", "function": function})
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "probe_result"} for call in made]
    return [{"role": "assistant", "content": None if null_content else "", "tool_calls": made}, *results]
