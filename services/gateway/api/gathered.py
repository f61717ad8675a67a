"""Compact forms for the parts of a response that grow with each token."""

from collections.abc import Iterator
from typing import Any

from orjson import Fragment, dumps

_RUN_BYTES = 256 << 10


class JsonArray:
    """An array whose items are serialised as they come, which leaves nothing but copying for the response's end."""

    __slots__ = ("_open_run", "_runs")

    def __init__(self) -> None:
        self._runs: list[Fragment] = []  # each is several items, with commas between them
        self._open_run = bytearray()

    def extend(self, items: list[Any]) -> None:
        if items:
            self._open_run += b","
            self._open_run += memoryview(dumps(items))[1:-1]
            if len(self._open_run) >= _RUN_BYTES:
                self._close_run()

    def value(self) -> list[Fragment]:
        """Returns what orjson writes as the whole array."""
        if self._open_run:
            self._close_run()
        return self._runs

    def _close_run(self) -> None:
        self._runs.append(Fragment(bytes(memoryview(self._open_run)[1:])))
        self._open_run = bytearray()


def json_pieces(value: Any) -> Iterator[bytes]:
    """Serialises a response a piece at a time, so that the event loop can serve others in between."""
    piece = bytearray()
    for part in _parts(value):
        if len(piece) >= _RUN_BYTES:
            yield bytes(piece)
            piece.clear()
        piece += part
    yield bytes(piece)


def _parts(value: Any) -> Iterator[bytes]:
    if isinstance(value, dict) and value:
        for at, (name, item) in enumerate(value.items()):
            yield (b",%b:" if at else b"{%b:") % dumps(name)
            yield from _parts(item)
        yield b"}"
    elif isinstance(value, list) and value:
        for at, item in enumerate(value):
            yield b"," if at else b"["
            yield from _parts(item)
        yield b"]"
    else:
        yield dumps(value)
