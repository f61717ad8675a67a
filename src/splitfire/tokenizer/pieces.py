"""The bytes that each token adds to a text, whatever comes before it."""

from collections.abc import Callable


class Pieces(dict[int, bytes]):
    """Token id to bytes, filled on first use. An id that the tokeniser lacks has no bytes."""

    def __init__(self, look_up: Callable[[int], bytes]) -> None:
        super().__init__()
        self._look_up = look_up

    def __missing__(self, token_id: int) -> bytes:
        piece = self[token_id] = self._look_up(token_id)
        return piece
