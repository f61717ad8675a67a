"""The tool-call formats: how each model family writes its calls.

A format is one `Format` value in `FORMATS`. The same description serves to detect it in a chat template, to parse its
calls (`reading.py`), to write them (`writing.py`) and to constrain them (`grammar.py`).
"""

from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from splitfire.errors import ConfigError


class Slot(Enum):
    """A part of a call that varies."""

    NAME = auto()
    NUMBER = auto()  # of the call in its chat
    CALL_ID = auto()  # [CALL_ID]a1b2c3d4e, which is read if it is there, and never written
    OBJECT = auto()  # {"name": "f", "arguments": {"a": 1}}
    JSON = auto()  # {"a": 1}
    KEYWORDS = auto()  # (a=1)
    XML = auto()  # <parameter=a>\n1\n</parameter>\n</function>
    PAIRS = auto()  # <arg_key>a</arg_key><arg_value>1</arg_value></tool_call>
    GEMMA = auto()  # {a:1,b:<|"|>text<|"|>}


class Omissible(str):
    """A literal in a call's layout that models sometimes leave out. It is written, but the parser does not need it."""

    __slots__ = ()


class CallIds(NamedTuple):
    """The form of the ids that a model expects of the calls in its history."""

    pattern: str  # a regular expression for the ids that are kept
    template: str  # the id that replaces any other, from the call's `name` and `number`


Layout = tuple[str | Slot, ...]
CALL_ID = "[CALL_ID]"
# What a parameter's name can be made of, where it has no quotes.
KEY_CHARS = {Slot.KEYWORDS: r"[^\s=,()]", Slot.XML: r"[^>\n]", Slot.PAIRS: r"[^<\n]"}
ARG_KEY, ARG_KEY_END, ARG_VALUE, ARG_VALUE_END = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"
PAIRS_END = "</tool_call>"
GEMMA_QUOTE = '<|"|>'


@dataclass(frozen=True)
class Format:
    """A tool-call format. Calls read: marker, opening, call, between, call, ..., closing.

    A string that may be one token stands alone in its tuple.
    """

    name: str
    markers: tuple[str, ...]  # any of them starts the calls; the first is the one that is written
    call: Layout
    signs: tuple[str, ...] = ()  # a chat template that has all these strings uses this format
    aliases: tuple[str, ...] = ()  # vLLM's other names for it
    opening: tuple[str, ...] = ()
    between: tuple[str, ...] = ()
    closing: tuple[str, ...] = ()
    trailer: str = ""  # may follow the closing
    bare_start: str = ""  # a completion that starts with this may be calls with no marker
    text_opening: str = ""  # opens the text before the calls, which the first marker closes
    writes_marker: bool = True
    arguments_key: str = "arguments"
    history_ids: CallIds | None = None  # None: any id will do
    inner_tags: tuple[str, ...] = ()  # within its slots, each of which may be one token
    after_tag: str = ""  # follows the closing tag of each key and value in Slot.PAIRS
    preamble: tuple[str, str] | None = None  # stands around the text before calls, where that is a message of its own
    end_tokens: tuple[str, ...] = ()  # end the model's turn, though some checkpoints do not list them all
    variants: tuple["Format", ...] = ()  # other forms that its models write, which are parsed but never written

    @cached_property
    def arguments(self) -> Slot:
        """The slot that holds a call's arguments."""
        return [part for part in self.call if isinstance(part, Slot)][-1]

    @property
    def readable(self) -> tuple["Format", ...]:
        """This form and its variants, in the order in which the parser tries them."""
        return (self, *self.variants)

    @cached_property
    def all_markers(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(marker for form in self.readable for marker in form.markers))

    @cached_property
    def bare_starts(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(form.bare_start for form in self.readable if form.bare_start))

    @cached_property
    def text_tags(self) -> frozenset[str]:
        """The markers that also stand around text, and so are never a part of it."""
        wrapping = [form for form in self.readable if form.text_opening]
        return frozenset(tag for form in wrapping for tag in (form.text_opening, form.markers[0]))

    def literals(self) -> set[str]:
        """Returns every fixed string of this format and its variants."""
        parts = (*self.markers, *self.opening, *self.call, *self.between, *self.closing, self.trailer, *self.inner_tags)
        own = {str(part) for part in parts if isinstance(part, str)} | ({CALL_ID} if Slot.CALL_ID in parts else set())
        return own.union(*(variant.literals() for variant in self.variants))


HERMES = Format(
    "hermes",
    signs=("<tool_call>",),
    aliases=("granite4",),
    markers=("<tool_call>",),
    call=("\n", Slot.OBJECT, "\n", "</tool_call>"),
    between=("\n", "<tool_call>"),
)

_QWEN_FUNCTION = (Slot.NAME, ">", "\n", Slot.XML, "\n", Omissible("</tool_call>"))
QWEN3_CODER = Format(
    "qwen3_coder",
    signs=("<function=", "<parameter="),
    aliases=("qwen3_xml",),
    markers=("<tool_call>",),
    call=("\n", "<function=", *_QWEN_FUNCTION),
    between=("\n", "<tool_call>"),
    variants=(  # after text, the models often leave out the first tag
        Format("qwen3_coder", ("<function=",), _QWEN_FUNCTION, between=("\n", "<tool_call>", "\n", "<function=")),
    ),
)

_LLAMA_OBJECTS = Format(
    "llama3_json",
    markers=("<|python_tag|>", "<|python_start|>"),
    call=(Slot.OBJECT,),
    between=(";", " "),
    trailer="<|python_end|>",
    bare_start="{",
    writes_marker=False,
    arguments_key="parameters",
)
_LLAMA_LIST = replace(_LLAMA_OBJECTS, opening=("[",), between=(",", " "), closing=("]",), bare_start="[")
_LLAMA_PYTHON = replace(_LLAMA_LIST, name="pythonic", call=(Slot.NAME, Slot.KEYWORDS))
# Llama 4's own template writes `<|python_start|>text<|python_end|>{...}{...}`.
_LLAMA_AFTER_TEXT = replace(
    _LLAMA_OBJECTS, markers=("<|python_end|>",), text_opening="<|python_start|>", between=(), bare_start=""
)
LLAMA_JSON = replace(
    _LLAMA_OBJECTS,
    signs=("ipython", '"parameters": '),
    aliases=("llama4_json",),
    variants=(_LLAMA_LIST, _LLAMA_PYTHON, _LLAMA_AFTER_TEXT),
)
PYTHONIC = replace(
    _LLAMA_PYTHON,
    signs=("ipython",),
    aliases=("llama4_pythonic",),
    variants=(_LLAMA_LIST, _LLAMA_OBJECTS, _LLAMA_AFTER_TEXT),
)

GRANITE = Format(
    "granite",
    signs=("<|tool_call|>",),
    markers=("<|tool_call|>", "<tool_call>"),
    opening=("[",),
    call=(Slot.OBJECT,),
    between=(",", " "),
    closing=("]",),
    bare_start="[",
)

MISTRAL_LIST = replace(
    GRANITE,
    name="mistral_list",
    signs=("[TOOL_CALLS]",),
    aliases=("mistral",),
    markers=("[TOOL_CALLS]",),
    bare_start="",
    history_ids=CallIds("[A-Za-z0-9]{9}", "{number:09d}"),
)
MISTRAL_ARGS = Format(
    "mistral_args",
    signs=("[TOOL_CALLS]", "[ARGS]"),
    aliases=("mistral",),
    markers=("[TOOL_CALLS]",),
    call=(Slot.NAME, Slot.CALL_ID, "[ARGS]", Slot.JSON),
    between=("[TOOL_CALLS]",),
    history_ids=MISTRAL_LIST.history_ids,
)


def _deepseek(words: str) -> str:
    """Spells one of DeepSeek's markers, which have full-width bars, and a low block for each space."""
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


_CALLS, _BEGIN, _SEPARATOR, _END = map(_deepseek, ("tool calls begin", "tool call begin", "tool sep", "tool call end"))
DEEPSEEK_V31 = Format(
    "deepseek_v31",
    signs=(_CALLS,),
    markers=(_CALLS,),
    call=(_BEGIN, Slot.NAME, _SEPARATOR, Slot.JSON, _END),
    closing=(_deepseek("tool calls end"),),
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V31,
    name="deepseek_v3",
    signs=(_CALLS, "```json"),
    call=(_BEGIN, "function", _SEPARATOR, Slot.NAME, "\n", "```json", "\n", Slot.JSON, "\n", "```", _END),
    between=("\n",),
)

KIMI = Format(
    "kimi_k2",
    signs=("<|tool_calls_section_begin|>",),
    markers=("<|tool_calls_section_begin|>",),
    call=(
        *("<|tool_call_begin|>", Omissible("functions."), Slot.NAME, ":", Slot.NUMBER),
        *("<|tool_call_argument_begin|>", Slot.JSON, "<|tool_call_end|>"),
    ),
    closing=("<|tool_calls_section_end|>",),
    history_ids=CallIds(r"functions\.[^:]+:[0-9]+", "functions.{name}:{number}"),
)

GLM_47 = Format(
    "glm47",
    signs=(ARG_KEY,),
    aliases=("glm45",),
    markers=("<tool_call>",),
    call=(Slot.NAME, Slot.PAIRS),
    between=("<tool_call>",),
    inner_tags=(ARG_KEY, ARG_KEY_END, ARG_VALUE, ARG_VALUE_END, PAIRS_END),
    end_tokens=("<|observation|>", "<|user|>"),
)
GLM_45 = replace(
    GLM_47,
    name="glm45",
    signs=(ARG_KEY, ARG_KEY_END + "\n"),
    aliases=("glm47",),
    call=(Slot.NAME, "\n", Slot.PAIRS),
    between=("\n", "<tool_call>"),
    after_tag="\n",
)

GEMMA_4 = Format(
    "gemma4",
    signs=("<|tool_call>", GEMMA_QUOTE),
    markers=("<|tool_call>",),
    call=(Omissible("call:"), Slot.NAME, Slot.GEMMA, "<tool_call|>"),
    between=("<|tool_call>",),
    inner_tags=(GEMMA_QUOTE,),
    end_tokens=("<|tool_response>", "<turn|>"),
)

# This layout is that of a call in a history. A completion is a series of messages, which `chat/harmony` describes.
HARMONY = Format(
    "harmony",
    signs=("<|start|>assistant", "<|channel|>", "<|message|>"),
    aliases=("openai",),
    markers=("<|start|>",),
    call=("assistant to=functions.", Slot.NAME, "<|channel|>", "commentary json", "<|message|>", Slot.JSON, "<|call|>"),
    between=("<|start|>",),
    inner_tags=("<|constrain|>", "<|end|>"),
    preamble=("<|start|>assistant<|channel|>commentary<|message|>", "<|end|>"),
    end_tokens=("<|call|>", "<|return|>"),
)

# A template's format is the first whose signs it has.
FORMATS = (
    *(HARMONY, GEMMA_4, GLM_45, GLM_47),
    *(KIMI, DEEPSEEK_V3, DEEPSEEK_V31, MISTRAL_ARGS, MISTRAL_LIST),
    *(QWEN3_CODER, GRANITE, HERMES, LLAMA_JSON, PYTHONIC),
)
PARSERS = {name: format for format in FORMATS for name in format.aliases} | {format.name: format for format in FORMATS}


def check_parser(name: str | None) -> str | None:
    if name is not None and name not in PARSERS:
        raise ConfigError(f"--tool-call-parser must be one of {', '.join(sorted(PARSERS))}, not {name!r}")
    return name


def choose_format(template_source: str, parser: str | None) -> Format | None:
    """Returns the named format, or else the template's, or None if that is not one that we know.

    Where formats share an alias, as Mistral's two do, the template decides between them.
    """
    detected = next((format for format in FORMATS if all(sign in template_source for sign in format.signs)), None)
    return detected if parser is None or (detected and parser in detected.aliases) else PARSERS[parser]
