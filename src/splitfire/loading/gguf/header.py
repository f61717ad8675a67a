"""Parses the header of one GGUF file, in time and memory that its real size bounds, whatever its counts claim.

The gguf package's reader (as of 0.19) does not suit a server. It maps the file, trusts every count, and makes two numpy
arrays for each string, which takes seconds for a vocabulary.
"""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from blake3 import blake3

from splitfire.errors import CheckpointError
from splitfire.loading.gguf.names import MAGIC
from splitfire.loading.gguf.types import TYPES, type_name

MAX_HEADER_BYTES = 100_000_000  # the largest vocabularies take about 15 MB
MAX_ENTRIES = 1 << 16  # of metadata, and of tensors
MAX_ITEMS = 1 << 22  # of all arrays together

_FIRST_READ_BYTES = 1 << 18
_DEFAULT_ALIGNMENT = 32
_STRING, _ARRAY = 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}  # for `struct`
_TYPE_OF_NUMBER = {each.number: each for each in TYPES.values()}


@dataclass(frozen=True)
class Source:
    """A file on this machine or on the hub."""

    name: str
    size_bytes: int
    read: Callable[[int, int], bytes]  # so many bytes (the second argument) from an offset


@dataclass(frozen=True)
class StoredTensor:
    type: str
    shape: tuple[int, ...]  # outermost axis first, which is the reverse of the file's order
    offset: int  # from the start of the file

    @property
    def size_bytes(self) -> int:
        return TYPES[self.type].size_bytes(math.prod(self.shape))


@dataclass(frozen=True)
class GgufHeader:
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]
    digest: bytes  # of its bytes


def read_header(source: Source) -> GgufHeader:
    """Reads a header, and checks that the file holds each tensor that it lists."""
    reader = _Reader(source)
    reader.check_version()
    tensor_count, key_count = reader.count("tensors", MAX_ENTRIES), reader.count("metadata keys", MAX_ENTRIES)
    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        if (key := reader.text()) in metadata:
            raise reader.damaged(f"it has the key {key!r} twice")
        metadata[key] = reader.value(key)
    entries = [reader.tensor() for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise reader.damaged(f"general.alignment must be a power of two, not {alignment!r:.40}")
    start, tensors = reader.at + -reader.at % alignment, {}
    for name, each in sorted(entries, key=lambda entry: entry[1].offset):
        if name in tensors:
            raise reader.damaged(f"it has the tensor {name!r} twice")
        if each.offset % alignment:
            raise reader.damaged(f"the tensor {name!r} is not aligned")
        tensors[name] = StoredTensor(each.type, each.shape, start + each.offset)
    for (name, each), (other, following) in pairwise(tensors.items()):
        if each.offset + each.size_bytes > following.offset:
            raise reader.damaged(f"the tensors {name!r} and {other!r} overlap")
    end = max((each.offset + each.size_bytes for each in tensors.values()), default=0)
    if end > source.size_bytes:
        raise CheckpointError(f"{source.name} is truncated: it has {source.size_bytes} bytes, not {end}")
    return GgufHeader(metadata, tensors, reader.digest())


class _Reader:
    """A cursor in a header, whose length is known only at its end. It reads ahead in steps that double."""

    def __init__(self, source: Source) -> None:
        self.at = 0
        self._source, self._data, self._items_left = source, b"", MAX_ITEMS

    def damaged(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self._source.name} is damaged: {cause}")

    def digest(self) -> bytes:
        return blake3(memoryview(self._data)[: self.at]).digest()

    def check_version(self) -> None:
        name, start = self._source.name, self._take(8)
        if start == b"version ":
            raise CheckpointError(f"{name} is a Git LFS pointer, not the model: run `git lfs pull`")
        if not start.startswith(MAGIC):
            raise CheckpointError(f"{name} is not a GGUF file: it does not start with {MAGIC.decode()}")
        if int.from_bytes(start[4:], "big") in (2, 3):
            raise CheckpointError(f"{name} is big-endian, which is not supported")
        if (version := int.from_bytes(start[4:], "little")) not in (2, 3):
            raise CheckpointError(f"{name} has GGUF version {version}, and only 2 and 3 are supported")

    def count(self, what: str, most: int) -> int:
        count = self._unsigned(8)
        if count > most:
            raise self.damaged(f"its header claims {count} {what}, and the limit is {most}")
        return count

    def text(self, errors: str = "strict") -> str:
        try:
            return self._take(self._unsigned(8)).decode(errors=errors)
        except UnicodeDecodeError:
            raise self.damaged(f"the string that ends at byte {self.at} is not UTF-8") from None

    def value(self, key: str) -> Any:
        kind = self._unsigned(4)
        if kind != _ARRAY:
            value = self._values(key, kind, 1)[0]
            return _as_written(value) if _NUMBERS.get(kind) == "f" else value
        kind, count = self._unsigned(4), self.count(f"items in {key!r}", self._items_left)
        self._items_left -= count
        return self._values(key, kind, count)

    def tensor(self) -> tuple[str, StoredTensor]:
        name, rank = self.text(), self._unsigned(4)
        if not 1 <= rank <= 4:
            raise self.damaged(f"the tensor {name!r:.80} claims {rank} dimensions")
        shape = tuple(self._unsigned(8) for _ in range(rank))[::-1]
        number, offset = self._unsigned(4), self._unsigned(8)
        if not (kind := _TYPE_OF_NUMBER.get(number)):
            raise CheckpointError(
                f"{self._source.name}: the tensor {name!r:.80} has the type {type_name(number)}, which is not"
                f" supported, only {', '.join(TYPES)}"
            )
        if not all(shape) or shape[-1] % kind.block_inputs:
            raise self.damaged(f"the tensor {name!r:.80} cannot have the shape {shape} in {kind.name}")
        return name, StoredTensor(kind.name, shape, offset)

    def _values(self, key: str, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            errors = "replace" if key.startswith("general.") else "strict"  # those are only descriptions
            return [self.text(errors) for _ in range(count)]
        if kind not in _NUMBERS:
            raise self.damaged(f"the key {key!r:.80} has values of the unknown type {kind}")
        layout = f"<{count}{_NUMBERS[kind]}"
        return list(struct.unpack(layout, self._take(struct.calcsize(layout))))

    def _unsigned(self, size_bytes: int) -> int:
        return int.from_bytes(self._take(size_bytes), "little")

    def _take(self, size_bytes: int) -> bytes:
        start, end = self.at, self.at + size_bytes
        if end > len(self._data):
            self._read_to(end)
        self.at = end
        return self._data[start:end]

    def _read_to(self, end: int) -> None:
        source, have = self._source, len(self._data)
        if end > MAX_HEADER_BYTES:
            raise self.damaged(f"its header claims at least {end} bytes, and the limit is {MAX_HEADER_BYTES}")
        if end > source.size_bytes:
            raise CheckpointError(f"{source.name} is truncated: it ends inside its header")
        wanted = min(max(end, 2 * have, _FIRST_READ_BYTES), source.size_bytes, MAX_HEADER_BYTES)
        self._data += source.read(have, wanted - have)
        if len(self._data) != wanted:
            raise CheckpointError(f"{source.name} changed while it was being read")


def _as_written(value: float) -> float:
    """Returns the shortest decimal that rounds to this fp32 value, which is what the original's config.json had."""
    decimals = (float(f"{value:.{digits}g}") for digits in range(1, 10) if abs(value) < 1e38)
    return next((each for each in decimals if struct.pack("<f", each) == struct.pack("<f", value)), value)
