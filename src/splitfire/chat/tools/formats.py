"""How each family spells its tool calls. One description serves to read them, to write them and to constrain them."""

from dataclasses import dataclass, replace
from enum import Enum, auto

from splitfire.errors import ConfigError


class Slot(Enum):
    NAME = auto()
    NUMBER = auto()  # of the call in its chat
    OBJECT = auto()  # {"name": "f", "arguments": {"a": 1}}
    JSON = auto()  # {"a": 1}
    KEYWORDS = auto()  # (a=1)
    XML = auto()  # <parameter=a>\n1\n</parameter>\n</function>
    CALL_ID = auto()  # [CALL_ID]a1b2c3d4e, which is read if it is there, and never written


Layout = tuple[str | Slot, ...]
# What a parameter's name can be made of, where it has no quotes.
KEY_CHARS = {Slot.KEYWORDS: r"[^\s=,()]", Slot.XML: r"[^>\n]"}


@dataclass(frozen=True)
class Format:
    """Calls read: marker, opening, call, between, call, ..., closing. A string that may be one token stands alone."""

    name: str
    markers: tuple[str, ...]  # any of them starts the calls; the first is the one that is written
    call: Layout
    opening: tuple[str, ...] = ()
    between: tuple[str, ...] = ()
    closing: tuple[str, ...] = ()
    trailer: str = ""  # may follow the closing
    bare_start: str = ""  # a completion that starts with this may be calls with no marker
    writes_marker: bool = True
    arguments_key: str = "arguments"
    history_id: str | None = None  # what the model expects of earlier calls' ids
    ends_reasoning: bool = False  # its models sometimes call without closing their reasoning first

    def literals(self) -> set[str]:
        parts = (*self.markers, *self.opening, *self.call, *self.between, *self.closing, self.trailer)
        return {part for part in parts if isinstance(part, str)} | ({CALL_ID} if Slot.CALL_ID in parts else set())


CALL_ID = "[CALL_ID]"

HERMES = Format(
    "hermes",
    markers=("<tool_call>",),
    call=("\n", Slot.OBJECT, "\n", "</tool_call>"),
    between=("\n", "<tool_call>"),
)
QWEN3_CODER = replace(
    HERMES,
    name="qwen3_coder",
    call=("\n", "<function=", Slot.NAME, ">", "\n", Slot.XML, "\n", "</tool_call>"),
    ends_reasoning=True,
)
LLAMA_JSON = Format(
    "llama3_json",
    markers=("<|python_tag|>", "<|python_start|>"),
    call=(Slot.OBJECT,),
    between=(";", " "),
    trailer="<|python_end|>",
    bare_start="{",
    writes_marker=False,
    arguments_key="parameters",
)
PYTHONIC = replace(
    LLAMA_JSON,
    name="pythonic",
    opening=("[",),
    call=(Slot.NAME, Slot.KEYWORDS),
    between=(",", " "),
    closing=("]",),
    bare_start="[",
)
GRANITE = Format(
    "granite",
    markers=("<|tool_call|>", "<tool_call>"),
    opening=("[",),
    call=(Slot.OBJECT,),
    between=(",", " "),
    closing=("]",),
    bare_start="[",
)
MISTRAL_LIST = replace(
    GRANITE, name="mistral_list", markers=("[TOOL_CALLS]",), bare_start="", history_id="{number:09d}"
)
MISTRAL_ARGS = Format(
    "mistral_args",
    markers=("[TOOL_CALLS]",),
    call=(Slot.NAME, Slot.CALL_ID, "[ARGS]", Slot.JSON),
    between=("[TOOL_CALLS]",),
    history_id=MISTRAL_LIST.history_id,
)


def _deepseek(words: str) -> str:
    """Spells one of DeepSeek's markers, which have full-width bars, and a low block for each space."""
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


_BEGIN, _SEPARATOR, _END = map(_deepseek, ("tool call begin", "tool sep", "tool call end"))
DEEPSEEK_V31 = Format(
    "deepseek_v31",
    markers=(_deepseek("tool calls begin"),),
    call=(_BEGIN, Slot.NAME, _SEPARATOR, Slot.JSON, _END),
    closing=(_deepseek("tool calls end"),),
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V31,
    name="deepseek_v3",
    call=(_BEGIN, "function", _SEPARATOR, Slot.NAME, "\n", "```json", "\n", Slot.JSON, "\n", "```", _END),
    between=("\n",),
)
KIMI = Format(
    "kimi_k2",
    markers=("<|tool_calls_section_begin|>",),
    call=(
        *("<|tool_call_begin|>", "functions.", Slot.NAME, ":", Slot.NUMBER),
        *("<|tool_call_argument_begin|>", Slot.JSON, "<|tool_call_end|>"),
    ),
    closing=("<|tool_calls_section_end|>",),
    history_id="functions.{name}:{number}",
)

# The first format for which the template's source has every string.
_SIGNS = (
    (KIMI, KIMI.markers),
    (DEEPSEEK_V3, (*DEEPSEEK_V3.markers, "```json")),
    (DEEPSEEK_V31, DEEPSEEK_V31.markers),
    (MISTRAL_ARGS, ("[TOOL_CALLS]", "[ARGS]")),
    (MISTRAL_LIST, ("[TOOL_CALLS]",)),
    (QWEN3_CODER, ("<function=", "<parameter=")),
    (GRANITE, ("<|tool_call|>",)),
    (HERMES, ("<tool_call>",)),
    (LLAMA_JSON, ("ipython", '"parameters": ')),
    (PYTHONIC, ("ipython",)),
)
# Our names, and vLLM's others. Its "mistral" is either format.
PARSERS = {format.name: format for format, _ in _SIGNS} | {
    "granite4": HERMES,
    "llama4_json": LLAMA_JSON,
    "llama4_pythonic": PYTHONIC,
    "mistral": MISTRAL_LIST,
    "qwen3_xml": QWEN3_CODER,
}


def check_parser(name: str | None) -> str | None:
    if name is not None and name not in PARSERS:
        raise ConfigError(f"--tool-call-parser must be one of {', '.join(sorted(PARSERS))}, not {name!r}")
    return name


def choose_format(template_source: str, parser: str | None) -> Format | None:
    """Returns the named format, or else the template's, or None if that is not one that we know."""
    detected = next((format for format, signs in _SIGNS if all(sign in template_source for sign in signs)), None)
    if parser is None or (parser == "mistral" and detected is MISTRAL_ARGS):
        return detected
    return PARSERS[parser]
