"""A checkpoint's tokeniser."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers

from splitfire.errors import CheckpointError
from splitfire.text.files import read_optional_json
from splitfire.text.pieces import Pieces

# Ordinary text has about 4 characters a token, so a text that fits is nearly always tokenised once.
_FIRST_CHARS_PER_TOKEN = 8
# The most tokens that cutting a text in the middle of a word is taken to add.
_CUT_TOKENS = 256


class Tokenizer:
    """Safe to use from several threads."""

    def __init__(self, folder: Path) -> None:
        self._backend = _load_backend(folder / "tokenizer.json")
        config = read_optional_json(folder / "tokenizer_config.json")
        # By role, such as "bos_token". Chat templates see these as variables.
        self.named_tokens = _named_tokens(read_optional_json(folder / "special_tokens_map.json")) | _named_tokens(
            config
        )
        self.pieces = Pieces(self._backend)
        self.special_ids = frozenset(
            token_id for token_id, token in self._backend.get_added_tokens_decoder().items() if token.special
        )
        self.eos_id = self._named_id("eos_token")
        bos_id = self._named_id("bos_token")
        self._bos = [] if bos_id is None else [bos_id]
        self._backend_adds_bos = self._backend.encode("").ids[:1] == self._bos
        wanted = config.get("add_bos_token")
        self._adds_bos = self._backend_adds_bos if wanted is None else bool(wanted)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        # Unlike `encode`, the batch call releases the GIL and works out no offsets.
        token_ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        if not add_special_tokens or self._adds_bos == self._backend_adds_bos:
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
        text: str = self._backend.decode_batch([list(token_ids)], skip_special_tokens=False)[0]
        return text

    def _named_id(self, role: str) -> int | None:
        token = self.named_tokens.get(role)
        return None if token is None else self._backend.token_to_id(token)


def _load_backend(path: Path) -> tokenizers.Tokenizer:
    if not path.is_file():
        raise CheckpointError(f"{path} is missing: the model needs a tokeniser in this format")
    try:
        backend = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise CheckpointError(f"{path} is damaged: {error}") from None
    # Some files keep these from training.
    backend.no_truncation()
    backend.no_padding()
    return backend


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    named = {}
    for role, value in config.items():
        token = value.get("content") if isinstance(value, dict) else value
        if role.endswith("_token") and isinstance(token, str):
            named[role] = token
    return named
