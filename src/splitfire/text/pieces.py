"""The bytes that each token adds to a text, whatever comes before it."""

import re

import tokenizers

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Decoders drop the space that opens a text, so a token is decoded behind this one.
_ANCHOR = "a"


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a visible Latin-1 byte as itself, and the rest, in order, from U+0100 on."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    invisible = sorted(set(range(0x100)) - set(visible))
    return {chr(byte): byte for byte in visible} | {chr(0x100 + rank): byte for rank, byte in enumerate(invisible)}


_BYTE_OF_LETTER = _byte_level_alphabet()


class Pieces(dict[int, bytes]):
    """Token id to bytes, filled on first use. An id that the tokeniser lacks has no bytes."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        super().__init__()
        self._backend = backend
        self._decoder = backend.decoder
        self._byte_level = self._decodes("\u0120", " ")
        self._byte_fallback = self._decodes("<0x41>", "A")

    def __missing__(self, token_id: int) -> bytes:
        token = self._backend.id_to_token(token_id)
        piece = self[token_id] = b"" if token is None else self._bytes_of(token)
        return piece

    def _bytes_of(self, token: str) -> bytes:
        # The decoder returns text, so tokens that can hold part of a character are read here.
        if self._byte_level and all(letter in _BYTE_OF_LETTER for letter in token):
            return bytes(_BYTE_OF_LETTER[letter] for letter in token)
        if self._byte_fallback and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        return self._text_of(token).encode()

    def _text_of(self, token: str) -> str:
        if self._decoder is None:
            return " " + token
        text: str = self._decoder.decode([_ANCHOR, token])
        return text.removeprefix(_ANCHOR)

    def _decodes(self, token: str, text: str) -> bool:
        return self._text_of(token) == text
