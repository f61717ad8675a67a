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
