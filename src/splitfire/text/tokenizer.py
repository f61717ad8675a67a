"""A checkpoint's tokeniser."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from splitfire.errors import CheckpointError
from splitfire.spec.files import TIKTOKEN, TOKENIZER
from splitfire.text.files import TOKENIZER_CONFIG, added_tokens, read_optional_json
from splitfire.text.json_vocabulary import JsonVocabulary
from splitfire.text.pieces import Pieces

# Ordinary text has about 4 characters a token, so a text that fits is nearly always tokenised once.
_FIRST_CHARS_PER_TOKEN = 8
# The most tokens that cutting a text in the middle of a word is taken to add.
_CUT_TOKENS = 256


class Vocabulary(Protocol):
    """What differs between the formats of a tokeniser's file."""

    special_ids: frozenset[int]

    def encode(self, text: str, add_special_tokens: bool) -> list[int]: ...

    def decode(self, token_ids: Sequence[int]) -> str: ...

    def token_id(self, token: str) -> int | None: ...

    def piece(self, token_id: int) -> bytes: ...


class Tokenizer:
    """Safe to use from several threads."""

    def __init__(self, folder: Path) -> None:
        config = read_optional_json(folder / TOKENIZER_CONFIG)
        self._vocabulary = _load_vocabulary(folder, config)
        # By role, such as "bos_token". Chat templates see these as variables.
        self.named_tokens = _named_tokens(read_optional_json(folder / "special_tokens_map.json")) | _named_tokens(
            config
        )
        self.pieces = Pieces(self._vocabulary.piece)
        self.special_ids = self._vocabulary.special_ids
        self.eos_id = self._named_id("eos_token")
        bos_id = self._named_id("bos_token")
        self._bos = [] if bos_id is None else [bos_id]
        self._file_adds_bos = self._vocabulary.encode("", True)[:1] == self._bos
        wanted = config.get("add_bos_token")
        self._adds_bos = self._file_adds_bos if wanted is None else bool(wanted)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        token_ids = self._vocabulary.encode(text, add_special_tokens)
        if not add_special_tokens or self._adds_bos == self._file_adds_bos:
            return token_ids
        return self._bos + token_ids if self._adds_bos else token_ids[len(self._bos) :]

    def encode_within(self, text: str, max_tokens: int, *, add_special_tokens: bool = True) -> list[int] | None:
        """None if the text's opening is already far over `max_tokens`. The work follows the limit, not the text."""
        chars = (max_tokens + _CUT_TOKENS) * _FIRST_CHARS_PER_TOKEN
        while chars < len(text):
            if len(self.encode(text[:chars])) > max_tokens + _CUT_TOKENS:
                return None
            chars *= 2
        return self.encode(text, add_special_tokens=add_special_tokens)

    def decode(self, token_ids: Sequence[int]) -> str:
        """A whole text, special tokens included. For a reply as it grows, see `Detokenizer`."""
        return self._vocabulary.decode(token_ids)

    def _named_id(self, role: str) -> int | None:
        token = self.named_tokens.get(role)
        return None if token is None else self._vocabulary.token_id(token)


def _load_vocabulary(folder: Path, config: dict[str, Any]) -> Vocabulary:
    added = added_tokens(folder, config)
    if (folder / TOKENIZER).is_file():
        return JsonVocabulary(folder / TOKENIZER, added)
    if (folder / TIKTOKEN).is_file():
        from splitfire.text.tiktoken_vocabulary import TiktokenVocabulary  # few models need the library

        return TiktokenVocabulary(folder / TIKTOKEN, added)
    raise CheckpointError(f"{folder / TOKENIZER} is missing: the model needs a tokeniser in this format, or {TIKTOKEN}")


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    named = {}
    for role, value in config.items():
        token = value.get("content") if isinstance(value, dict) else value
        if role.endswith("_token") and isinstance(token, str):
            named[role] = token
    return named
