"""One safetensors file, read by position: nothing is mapped, so only what is asked for becomes resident."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from splitfire.errors import CheckpointError
from splitfire.files import damaged, parse_json, reading

Bytes = NDArray[np.uint8]

MAX_HEADER_BYTES = 100_000_000  # the safetensors library's own limit
CHUNK_BYTES = 8 << 20
# The dtypes that can be read: each one's width in bytes, and its name in numpy or ml_dtypes.
DTYPES = {
    "BOOL": (1, "bool"),
    **{f"U{bits}": (bits // 8, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"I{bits}": (bits // 8, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": (bits // 8, f"float{bits}") for bits in (16, 32, 64)},
    "C64": (8, "complex64"),
    "BF16": (2, "bfloat16"),
    "F8_E4M3": (1, "float8_e4m3fn"),
    "F8_E5M2": (1, "float8_e5m2"),
    "F8_E8M0": (1, "float8_e8m0fnu"),
}
# For each float type that a weight or a scale can have: the least bits, without the sign, that are not a finite number.
_LEAST_NOT_FINITE = {"BF16": 0x7F80, "F16": 0x7C00, "F32": 0x7F80_0000, "F8_E4M3": 0x7F}


def all_finite(data: Bytes, dtype: str) -> bool:
    """Whether these bytes of a tensor hold no NaN and no infinity. It is true of types that are not served."""
    if not (least := _LEAST_NOT_FINITE.get(dtype)):
        return True
    # As integers, the largest signed value is the largest positive float, and the largest unsigned one is the most
    # negative. Two maxima need no temporary array, and no conversion.
    width = DTYPES[dtype][0]
    positive, negative = (int(data.view(f"<{kind}{width}").max(initial=0)) for kind in "iu")
    return positive < least and negative < (1 << 8 * width - 1) + least


def numpy_dtype(dtype: str) -> np.dtype[Any]:
    import ml_dtypes  # 0.7 takes over half a second to import, and a start from the weight cache reads no tensor

    name = DTYPES[dtype][1]
    return np.dtype(getattr(ml_dtypes, name, name))


@dataclass(frozen=True)
class TensorInfo:
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    offset: int  # from the end of the header
    size_bytes: int


@dataclass(frozen=True)
class Header:
    raw: bytes  # with its 8-byte length
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]  # in the order of their bytes

    @property
    def file_bytes(self) -> int:
        return len(self.raw) + sum(info.size_bytes for info in self.tensors.values())


def parse_header(path: Path, raw: bytes) -> Header:
    entries = parse_json(path, raw[8:])
    metadata = entries.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict):
        raise damaged(path, "its metadata is malformed")
    tensors = [(name, _parse_entry(path, name, entry)) for name, entry in entries.items()]
    tensors.sort(key=lambda item: (item[1].offset, item[1].size_bytes, item[0]))
    end = 0
    for name, info in tensors:
        if info.offset != end:
            raise damaged(path, f"tensor {name!r} does not start where the one before it ends")
        end += info.size_bytes
    return Header(raw, metadata, dict(tensors))


def _parse_entry(path: Path, name: str, entry: object) -> TensorInfo:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [start, end]} if (
            all(type(number) is int and 0 <= number < 1 << 63 for number in (*shape, start, end)) and start <= end
        ):
            # A dtype that we do not know can still be packed, hashed or skipped.
            if dtype in DTYPES and math.prod(shape) * DTYPES[dtype][0] != end - start:
                raise damaged(path, f"tensor {name!r} has {end - start} bytes, which is not {dtype} {shape}")
            return TensorInfo(dtype, tuple(shape), start, end - start)
    raise damaged(path, f"the header's entry for {name!r} is malformed")


class WeightFile(Protocol):
    """What an ordinary file and a packed one have in common. Reads are thread-safe."""

    path: Path
    status: os.stat_result  # when it was opened
    header: Header  # of the ordinary file

    def read(self, name: str, start: int, end: int) -> Bytes:
        """A range of a tensor's bytes."""

    def chunks(self, name: str) -> Iterator[Bytes]:
        """All of a tensor's bytes, in pieces of bounded size."""


class TensorFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path):
            self.status = path.stat()
        size_bytes = self.status.st_size
        if size_bytes < 8:
            raise CheckpointError(f"{path} is truncated: it has only {size_bytes} bytes")
        length = self._read_at(0, 8).tobytes()
        if length == b"version ":
            raise CheckpointError(f"{path} is a Git LFS pointer, not the weights: run `git lfs pull`")
        header_bytes = 8 + int.from_bytes(length, "little")
        if header_bytes > MAX_HEADER_BYTES:
            raise damaged(path, "it does not start with a safetensors header")
        if header_bytes > size_bytes:
            raise CheckpointError(f"{path} is truncated: it ends inside its header")
        self.header = parse_header(path, self._read_at(0, header_bytes).tobytes())
        if size_bytes != self.header.file_bytes:
            fault = "truncated" if size_bytes < self.header.file_bytes else "damaged"
            raise CheckpointError(f"{path} is {fault}: it has {size_bytes} bytes, not {self.header.file_bytes}")

    def read(self, name: str, start: int, end: int) -> Bytes:
        return self._read_at(len(self.header.raw) + self.header.tensors[name].offset + start, end - start)

    def chunks(self, name: str) -> Iterator[Bytes]:
        size_bytes = self.header.tensors[name].size_bytes
        for start in range(0, size_bytes, CHUNK_BYTES):
            yield self.read(name, start, min(start + CHUNK_BYTES, size_bytes))

    def _read_at(self, offset: int, size_bytes: int) -> Bytes:
        data = np.empty(size_bytes, np.uint8)
        with reading(self.path), self.path.open("rb") as file:
            file.seek(offset)
            count = file.readinto(data.data)
            now = os.fstat(file.fileno())
        # Otherwise new bytes could be cached under the digest of the old ones.
        if count != size_bytes or (now.st_size, now.st_mtime_ns) != (self.status.st_size, self.status.st_mtime_ns):
            raise CheckpointError(f"{self.path} changed while it was being read")
        return data
