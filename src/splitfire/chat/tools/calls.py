"""The tools that a request offers, and the calls that a completion makes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from splitfire.errors import RequestError

MAX_TOOLS = 1024
NAME_CHAR = r"[A-Za-z0-9_.-]"
_NAME = re.compile(NAME_CHAR + "{1,128}")

Schema = Mapping[str, Any]
CallStatus = Literal["open", "complete", "abandoned"]


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: Schema | None = None  # None: it takes none
    strict: bool = False  # its arguments are constrained even when the model may choose not to call it

    @property
    def schema(self) -> Schema:
        return self.parameters or {"type": "object", "properties": {}}

    def definition(self) -> dict[str, Any]:
        """Returns the tool as chat templates expect it. Some fail without a description."""
        function = {"name": self.name, "description": self.description or "", "parameters": self.schema}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class ToolUse:
    tools: Sequence[Tool] = ()
    choice: str = "auto"  # or "none", or "required"
    only: Sequence[str] | None = None  # the model sees all the tools, but may call only these
    parallel: bool = True

    def check(self) -> None:
        if len(self.tools) > MAX_TOOLS:
            raise RequestError(f"tools has {len(self.tools)} entries, but the limit is {MAX_TOOLS}", field="tools")
        names = set()
        for tool in self.tools:
            if not _NAME.fullmatch(tool.name):
                message = f"tools has the name {tool.name[:140]!r}, but a name is 1 to 128 letters, digits or _.-"
                raise RequestError(message, field="tools")
            if tool.name in names:
                raise RequestError(f"tools has the name {tool.name!r} twice", field="tools")
            if tool.schema.get("type", "object") != "object":
                raise RequestError(f'in tools, the schema of {tool.name} must have the type "object"', field="tools")
            names.add(tool.name)
        if self.choice not in ("auto", "none", "required"):
            message = f"tool_choice must be auto, none, required or a tool, not {self.choice[:40]!r}"
            raise RequestError(message, field="tool_choice")
        for name in self.only or ():
            if name not in names:
                raise RequestError(f"tool_choice names {name[:140]!r}, which is not in tools", field="tool_choice")
        if self.choice == "required" and not self.allowed():
            raise RequestError("tool_choice requires a call, but there are no tools", field="tool_choice")

    def needs_grammar(self) -> bool:
        return any(map(self.constrains, self.allowed()))

    def constrains(self, tool: Tool) -> bool:
        """Returns whether a grammar holds the tool's calls to its schema."""
        return tool.strict or self.choice == "required"

    def allowed(self) -> list[Tool]:
        if self.choice == "none":
            return []
        only = None if self.only is None else set(self.only)
        return [tool for tool in self.tools if only is None or tool.name in only]


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # a JSON object


class ToolCallDelta(NamedTuple):
    """A piece of a streamed tool call.

    The pieces of a call that ends as "complete" join to its `ToolCall.arguments`. One that ends as "abandoned" was
    malformed or cut off: it has no `ToolCall`, and its pieces join to no valid JSON.
    """

    index: int  # type: ignore[assignment]  # of the call in its completion, abandoned ones included
    id: str
    name: str
    arguments: str
    first: bool
    status: CallStatus
