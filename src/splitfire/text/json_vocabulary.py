"""A `tokenizer.json`, which most checkpoints have."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from splitfire.spec.files import damaged

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Decoders drop the space that opens a text, so a token is decoded behind this one.
_ANCHOR = "a"
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a visible Latin-1 byte as itself, and the rest, in order, from U+0100 on."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    invisible = sorted(set(range(0x100)) - set(visible))
    return {chr(byte): byte for byte in visible} | {chr(0x100 + rank): byte for rank, byte in enumerate(invisible)}


_BYTE_OF_LETTER = _byte_level_alphabet()
_LETTERS, _TO_LATIN_1 = frozenset(_BYTE_OF_LETTER), str.maketrans(_BYTE_OF_LETTER)


class JsonVocabulary:
    def __init__(self, path: Path, added: Mapping[int, Mapping[str, Any]]) -> None:
        try:
            self._backend = backend = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise damaged(path, str(error)) from None
        # Some files keep these from training.
        backend.no_truncation()
        backend.no_padding()
        # Some checkpoints list their newest tokens only in the config.
        for token in added.values():
            if backend.token_to_id(token["content"]) is None:
                flags = {name: bool(token[name]) for name in _TOKEN_FLAGS if name in token}
                backend.add_tokens([tokenizers.AddedToken(token["content"], **flags)])
        self.special_ids = frozenset(
            token_id for token_id, token in backend.get_added_tokens_decoder().items() if token.special
        )
        self._decoder = backend.decoder
        self._byte_level = self._text_of("\u0120") == " "
        self._byte_fallback = self._text_of("<0x41>") == "A"

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, the batch call releases the GIL and works out no offsets.
        token_ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return token_ids

    def decode(self, token_ids: Sequence[int]) -> str:
        text: str = self._backend.decode_batch([list(token_ids)], skip_special_tokens=False)[0]
        return text

    def token_id(self, token: str) -> int | None:
        token_id: int | None = self._backend.token_to_id(token)
        return token_id

    def piece(self, token_id: int) -> bytes:
        token = self._backend.id_to_token(token_id)
        if token is None:
            return b""
        # The decoder returns text, so tokens that can hold part of a character are read here.
        if self._byte_level and _LETTERS.issuperset(token):
            return token.translate(_TO_LATIN_1).encode("latin-1")
        if self._byte_fallback and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        return self._text_of(token).encode()

    def _text_of(self, token: str) -> str:
        if self._decoder is None:
            return " " + token
        text: str = self._decoder.decode([_ANCHOR, token])
        return text.removeprefix(_ANCHOR)
