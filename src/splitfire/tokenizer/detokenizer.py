"""Turns a completion into text, a token at a time."""

import codecs
from collections.abc import Set

from splitfire.tokenizer.tokenizer import Tokenizer


class Detokenizer:
    """An incremental detokeniser that gives whole characters, at a constant cost for each token.

    A completion continues its prompt, so a space that opens it is kept. Bytes that can be no character become U+FFFD.
    """

    __slots__ = ("_partial", "_pieces", "_skipped_ids")

    def __init__(
        self, tokenizer: Tokenizer, *, skip_special_tokens: bool = True, kept_ids: Set[int] = frozenset()
    ) -> None:
        """Starts an empty completion. `kept_ids` are special tokens that the output parser needs, so they stay."""
        self._pieces = tokenizer.pieces
        self._skipped_ids = tokenizer.special_ids if skip_special_tokens else frozenset()
        if kept_ids:
            self._skipped_ids -= kept_ids
        self._partial = b""  # the start of a character: at most 3 bytes

    def push(self, token_id: int) -> str:
        if token_id in self._skipped_ids:
            return ""
        data = self._partial + self._pieces[token_id]
        text, used_bytes = codecs.utf_8_decode(data, "replace", False)
        self._partial = data[used_bytes:]
        return text

    def skips(self, token_id: int) -> bool:
        return token_id in self._skipped_ids

    def flush(self) -> str:
        """Returns what is left when the completion ends in the middle of a character."""
        data, self._partial = self._partial, b""
        return data.decode(errors="replace")
