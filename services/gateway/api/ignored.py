"""What a request asks for and does not get, which its response lists.

Agents send hosted tools and such settings unasked, so refusing them would refuse the agent.
"""

from splitfire.chat.tools.calls import MAX_TOOLS, ToolUse
from splitfire.errors import RequestError


class Ignored:
    """The entries of a response's `ignored` field."""

    def __init__(self) -> None:
        self._entries: list[dict[str, str]] = []
        self._tool_names: list[str] = []

    def setting(self, field: str, value: object, why: str) -> None:
        """Lists a field, if the request sets it."""
        if value:
            self._add(field, f"not applied: {why}")

    def tool(self, path: str, kind: str, name: object) -> None:
        """Lists a tool that its vendor defines or runs."""
        self._tool_names.append((name if isinstance(name, str) else kind)[:140])
        message = f"the {kind[:140]} tool was not offered to the model: this server has no built-in tools"
        self._add(f"{path}.type", message)

    def check_not_required(self, use: ToolUse) -> None:
        """Raises RequestError if `tool_choice` cannot be met without a tool that is left out."""
        named = set(use.only or ()) - {tool.name for tool in use.tools}
        for name in self._tool_names:
            if name in named or (use.choice == "required" and not use.tools):
                message = f"tool_choice requires the tool {name!r}, but this server has no built-in tools"
                raise RequestError(message, field="tool_choice")

    def as_field(self) -> dict[str, list[dict[str, str]]]:
        """Returns the response's `ignored` field, which is there only if it has entries."""
        return {"ignored": self._entries} if self._entries else {}

    def _add(self, param: str, message: str) -> None:
        if len(self._entries) >= 2 * MAX_TOOLS:  # namespaces can hold far more than a request's limit
            raise RequestError(f"tools has too many entries: the limit is {MAX_TOOLS}", field="tools")
        self._entries.append({"param": param, "message": message})
