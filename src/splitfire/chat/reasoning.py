"""The block in which a model thinks before it answers."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Reasoning:
    opening: str
    closing: str
    opened: bool = False  # by the prompt

    def after(self, prompt_ending: str) -> "Reasoning | None":
        """Returns the block as a prompt leaves it, or None if closed, which is how templates turn thinking off."""
        ending = prompt_ending.rstrip()
        return None if ending.endswith(self.closing) else replace(self, opened=ending.endswith(self.opening))


_KNOWN = (Reasoning("<think>", "</think>"), Reasoning("[THINK]", "[/THINK]"))


def find_reasoning(template_source: str) -> Reasoning | None:
    return next((each for each in _KNOWN if each.opening in template_source or each.closing in template_source), None)


def thinking_variables(enabled: bool) -> dict[str, bool]:
    """Returns the thinking switch under both its names: Qwen's, and that of DeepSeek, Kimi and Granite."""
    return {"enable_thinking": enabled, "thinking": enabled}


def effort_variables(effort: str | None) -> dict[str, str | bool]:
    """Returns the template variables for a request's reasoning effort, of which "none" turns thinking off."""
    return {} if effort is None else {"reasoning_effort": effort, **thinking_variables(enabled=effort != "none")}
