"""Reasoning: the block in which a model thinks before it answers, and the template variables that control it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

# Every reasoning effort that one of the APIs has, from the least to the most.
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


@dataclass(frozen=True)
class Reasoning:
    opening: str
    closing: str
    opened: bool = False  # by the prompt
    closed: bool = False  # by the prompt
    lead: str = ""  # white space that the model writes before the block, and before its answer
    label: str = ""  # the line that follows the opening, and is no part of the reasoning
    recurs: bool = False  # the model may open another block in its answer, even with thinking off
    answer_tags: tuple[str, str] | None = None  # that the model puts around the answer after a block
    other_spellings: tuple[tuple[str, str], ...] = ()  # of the opening and the closing

    @property
    def openings(self) -> tuple[str, ...]:
        return self.opening, *(opening for opening, _ in self.other_spellings)

    @property
    def closings(self) -> tuple[str, ...]:
        return self.closing, *(closing for _, closing in self.other_spellings)

    def after(self, prompt_ending: str) -> "Reasoning | None":
        """Returns the block as a prompt leaves it. Templates turn thinking off by closing it.

        The result is None if the block is closed, and the completion will have nothing of it to parse.
        """
        ending = prompt_ending.rstrip()
        if ending.endswith(self.closings):
            return replace(self, closed=True) if self.recurs or self.lead else None
        return replace(self, opened=ending.endswith(tuple(each + self.label.rstrip() for each in self.openings)))


class _Known(NamedTuple):
    reasoning: Reasoning
    signs: tuple[str, ...]  # a chat template that has any of these strings uses it
    parsers: tuple[str, ...]  # the names that vLLM's --reasoning-parser has for it


_THINK = Reasoning("<think>", "</think>")
_GRANITE = Reasoning(
    "Here is my thought process:",
    "Here is my response:",
    other_spellings=(("Here's my thought process:", "Here's my response:"),),
)
HARMONY_ANALYSIS = Reasoning("<|channel|>analysis<|message|>", "<|end|>")

# A template's reasoning is the first whose sign it has. A name that several share means the last.
_KNOWN = (
    _Known(HARMONY_ANALYSIS, (HARMONY_ANALYSIS.opening,), ("openai_gptoss",)),
    _Known(Reasoning("<|channel>", "<channel|>", label="thought\n", recurs=True), ("<|channel>",), ("gemma4",)),
    _Known(replace(_THINK, lead="\n"), (r"'\n<think></think>'",), ("glm45", "glm47")),
    _Known(replace(_THINK, answer_tags=("<response>", "</response>")), ("<response></response>",), ("granite",)),
    _Known(_THINK, ("<think>", "</think>"), ("deepseek_r1", "deepseek_v3", "glm45", "glm47", "kimi_k2", "qwen3")),
    _Known(Reasoning("[THINK]", "[/THINK]"), ("[THINK]", "[/THINK]"), ("mistral",)),
    _Known(_GRANITE, (_GRANITE.opening,), ("granite",)),
)
PARSERS = {name: known.reasoning for known in _KNOWN for name in known.parsers}


def find_reasoning(template_source: str, parser: str | None = None) -> Reasoning | None:
    """Returns the named parser's markers, or else the template's. Where a name has several, the template decides."""
    detected = next((known for known in _KNOWN if any(sign in template_source for sign in known.signs)), None)
    if detected and (not parser or parser in detected.parsers):
        return detected.reasoning
    return PARSERS[parser] if parser else None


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
