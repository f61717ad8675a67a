"""How each byte-level tokeniser splits a text before merging. A GGUF has only a name for this: tokenizer.ggml.pre."""

from dataclasses import dataclass
from typing import Any

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_UPPER, _LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"


@dataclass(frozen=True)
class PreTokenizer:
    """The original's settings. `adds_bos` and `nfc` hold where the file does not say."""

    patterns: tuple[str, ...]  # each splits the pieces of the one before
    gpt2_pattern: bool = False  # GPT-2's own comes last
    ignore_merges: bool = False  # a piece that is a token is taken whole
    adds_bos: bool = False
    nfc: bool = False

    def steps(self) -> list[dict[str, Any]]:
        """Returns it as tokenizer.json has it."""
        splits = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in self.patterns
        ]
        last = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": self.gpt2_pattern}
        return [*splits, last]


def _words(letters: str, digits: str) -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(ending: str, digits: str, after_symbols: str, within: str = "") -> str:
    upper, lower = f"[{_UPPER}{within}]", f"[{_LOWER}{within}]"
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[{after_symbols}]*|{_SPACES}"


_GPT4 = _words(r"\p{L}", _THREE_DIGITS)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)
_KIMI = r"\p{Han}+|" + _cased_words(_CONTRACTION + "?", _THREE_DIGITS, r"\r\n", r"&&[^\p{Han}]")

PRE_TOKENIZERS = {
    name: each
    for names, each in {
        "dbrx smaug-bpe": PreTokenizer((_GPT4,)),
        "deepseek-v3": PreTokenizer(_DEEPSEEK_V3),
        "glm4": PreTokenizer((_GPT4,), ignore_merges=True),
        "gpt-2 granite-docling": PreTokenizer((), gpt2_pattern=True),
        "gpt-4o llama4": PreTokenizer((_cased_words(_CONTRACTION + "?", _THREE_DIGITS, r"\r\n/"),), ignore_merges=True),
        "kimi-k2": PreTokenizer((_KIMI,), ignore_merges=True),
        "llama-bpe llama-v3 llama3": PreTokenizer((_GPT4,), ignore_merges=True, adds_bos=True),
        "qwen2 deepseek-r1-qwen": PreTokenizer((_words(r"\p{L}", _DIGIT),), nfc=True),
        "qwen35": PreTokenizer((_words(r"\p{L}\p{M}", _DIGIT),), nfc=True),
        "refact smollm starcoder": PreTokenizer((_DIGIT,), gpt2_pattern=True),
        "tekken pixtral": PreTokenizer((_cased_words("", _DIGIT, r"\r\n/"),), ignore_merges=True, adds_bos=True),
    }.items()
    for name in names.split()
}
