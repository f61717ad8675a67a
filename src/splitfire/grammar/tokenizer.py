"""A checkpoint's tokeniser as llguidance wants it. Its own adapter would import `transformers`."""

import time
from collections.abc import Collection

from llguidance import LLTokenizer, TokenizerWrapper

from splitfire.tokenizer.tokenizer import Tokenizer

# Some tokenisers put a space before a text. Behind this character, which merges with nothing, they do not.
_ANCHOR = "\x02"
# Between offers of the GIL. A step needs it several times, and would otherwise wait a whole switch interval for each.
_TOKENS_PER_TURN = 256


class _Adapter:
    """The tokeniser as llguidance calls it.

    It tokenises the text that a grammar forces, so that the model sees the usual tokens.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_token_ids: list[int]) -> None:
        self._tokenizer = tokenizer
        self._special_ids = {each for each in tokenizer.special_ids if each < vocab_size}.union(end_token_ids)
        self._anchor_tokens = len(tokenizer.encode(_ANCHOR, add_special_tokens=False))
        self.eos_token_id = end_token_ids[0]
        self.special_token_ids = sorted(self._special_ids)
        self.tokens = _all_pieces(tokenizer, vocab_size)
        self._id_of_byte = {
            piece[0]: token_id
            for token_id, piece in enumerate(self.tokens)
            if len(piece) == 1 and token_id not in self._special_ids
        }

    def __call__(self, data: bytes) -> list[int]:
        text = data.decode()
        for prefix, skipped in (("", 0), (_ANCHOR, self._anchor_tokens)):
            token_ids = self._tokenizer.encode(prefix + text, add_special_tokens=False)[skipped:]
            if self._spells(token_ids, data):
                return token_ids
        # The text looks like a special token, or the tokeniser normalises it.
        return [self._id_of_byte[byte] for byte in data if byte in self._id_of_byte]

    def _spells(self, token_ids: list[int], data: bytes) -> bool:
        if max(token_ids, default=0) >= len(self.tokens) or not self._special_ids.isdisjoint(token_ids):
            return False
        return b"".join(self.tokens[token_id] for token_id in token_ids) == data


def _all_pieces(tokenizer: Tokenizer, vocab_size: int) -> list[bytes]:
    """Returns the bytes of every token. An id that only the model has gets none, and is never allowed."""
    pieces = []
    for token_id in range(vocab_size):
        if not token_id % _TOKENS_PER_TURN:
            time.sleep(0)
        pieces.append(tokenizer.pieces[token_id])
    return pieces


def grammar_tokenizer(tokenizer: Tokenizer, vocab_size: int, end_token_ids: Collection[int]) -> LLTokenizer:
    """Builds llguidance's tokeniser for the model's `vocab_size`.

    A grammar's text never matches a special token or an end token.
    """
    ends = sorted(end_token_ids)
    return LLTokenizer(TokenizerWrapper(_Adapter(tokenizer, vocab_size, ends)), eos_token=ends)
