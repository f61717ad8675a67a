"""Reasoning: the block in which a model thinks before it answers, and the template variables that control it."""

from dataclasses import dataclass, replace

# Every reasoning effort that one of the APIs has, from the least to the most.
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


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


# The names that vLLM's --reasoning-parser has for them.
PARSERS = dict.fromkeys(("deepseek_r1", "deepseek_v3", "glm45", "kimi_k2", "qwen3"), _KNOWN[0]) | {"mistral": _KNOWN[1]}


def find_reasoning(template_source: str, parser: str | None = None) -> Reasoning | None:
    """Returns the named parser's markers, or else those that the template shows."""
    if parser:
        return PARSERS[parser]
    return next((each for each in _KNOWN if each.opening in template_source or each.closing in template_source), None)


def thinking_variables(enabled: bool) -> dict[str, bool]:
    """Returns the thinking switch under both its names: Qwen's, and that of DeepSeek, Kimi and Granite."""
    return {"enable_thinking": enabled, "thinking": enabled}


def effort_variables(effort: str | None) -> dict[str, str | bool]:
    """Returns the template variables for a request's reasoning effort, of which "none" turns thinking off."""
    return {} if effort is None else {"reasoning_effort": effort, **thinking_variables(enabled=effort != "none")}


def nearest_efforts(effort: object) -> list[str]:
    """Lists the efforts to try in place of one that a template refuses, the nearest first, and of two the higher.

    A number from 0 to 1, as SGLang takes, is a place on that scale. The list is empty for what no API has.
    """
    if isinstance(effort, str) and effort in EFFORTS:
        place: float = EFFORTS.index(effort)
    elif isinstance(effort, int | float) and 0 <= effort <= 1:
        place = effort * (len(EFFORTS) - 1)
    else:
        return []
    return sorted(EFFORTS[:0:-1], key=lambda other: abs(EFFORTS.index(other) - place))
