"""Reads one safetensors file. The safetensors library parses and validates its header.

Tensor bytes are read here, by position, because the library's own readers (as of 0.8) do not suit a shard. Its pread
back end reads a whole tensor for any slice of it, and holds the GIL meanwhile. Its mmap back end keeps what it read
resident, and dies of SIGBUS if the file is truncated. Neither can return FP8 without torch.
"""

import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from splitfire.errors import CheckpointError
from splitfire.files import damaged, reading
from splitfire.host import anonymous_memory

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
    """Returns whether these bytes of a tensor hold no NaN and no infinity. It is true of types that are not served."""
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


class WeightFile(Protocol):
    """A file of tensors, ordinary or packed. Reads are thread-safe."""

    path: Path
    status: os.stat_result  # when it was opened
    header: Header  # of the ordinary file

    def read(self, name: str, start: int, end: int) -> Bytes:
        """Returns a range of a tensor's bytes."""

    def chunks(self, name: str) -> Iterator[Bytes]:
        """Yields all of a tensor's bytes, in pieces of bounded size."""


class TensorFile:
    """An ordinary safetensors file. A read raises CheckpointError if the file has changed since it was opened."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path):
            self.status = path.stat()
        self.header = _parse_header(path, self._read_raw_header(), self.status.st_size)

    def _read_raw_header(self) -> bytes:
        """Returns the file up to its first tensor, which `pack` must keep byte for byte."""
        size_bytes = self.status.st_size
        if size_bytes < 8:
            raise CheckpointError(f"{self.path} is truncated: it has only {size_bytes} bytes")
        length = self._read_at(0, 8).tobytes()
        if length == b"version ":
            raise CheckpointError(f"{self.path} is a Git LFS pointer, not the weights: run `git lfs pull`")
        header_bytes = 8 + int.from_bytes(length, "little")
        if header_bytes > MAX_HEADER_BYTES:
            raise damaged(self.path, "it does not start with a safetensors header")
        if header_bytes > size_bytes:
            raise CheckpointError(f"{self.path} is truncated: it ends inside its header")
        return self._read_at(0, header_bytes).tobytes()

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
        if count != size_bytes or _has_changed(self.status, now):
            raise CheckpointError(f"{self.path} changed while it was being read")
        return data


def _has_changed(old: os.stat_result, new: os.stat_result) -> bool:
    # Neither alone shows a replacement: chmod moves the ctime, and some network file systems renumber inodes.
    replaced = old.st_ino != new.st_ino and old.st_ctime_ns != new.st_ctime_ns
    return replaced or (old.st_size, old.st_mtime_ns) != (new.st_size, new.st_mtime_ns)


def _parse_header(path: Path, raw: bytes, file_bytes: int) -> Header:
    try:
        with reading(path), _private_copy(path, raw, file_bytes) as copy:
            file: Any = safe_open(copy, "numpy", backend="pread")
    except SafetensorError as error:
        raise _explain(path, raw, file_bytes, error) from None
    tensors, offset = {}, 0
    with file:
        # The library gives no offsets, but it has checked that the tensors lie end to end, in this order.
        for name in file.offset_keys():
            tensor = file.get_slice(name)
            dtype, shape = tensor.get_dtype(), tuple(tensor.get_shape())
            tensors[name] = TensorInfo(dtype, shape, offset, math.prod(shape) * _element_bits(dtype) // 8)
            offset += tensors[name].size_bytes
        header = Header(raw, file.metadata() or {}, tensors)
    if header.file_bytes != file_bytes:
        raise CheckpointError(
            f"{path} has a dtype of unknown width among {sorted({t.dtype for t in tensors.values()})}"
        )
    return header


@contextmanager
def _private_copy(path: Path, raw: bytes, file_bytes: int) -> Iterator[str]:
    """Yields the path of a sparse file in memory with the same header and size.

    The library maps a file to parse it, so it would die of SIGBUS if `cp` truncated the real one just then.
    """
    with ExitStack() as held:
        copy = str(path)
        with suppress(OSError):  # `ulimit -f` applies to files in memory too, and must not prevent reading
            file = held.enter_context(os.fdopen(anonymous_memory(file_bytes, "splitfire-header"), "wb"))
            file.write(raw)
            file.flush()
            copy = f"/dev/fd/{file.fileno()}"
        yield copy


def _element_bits(dtype: str) -> int:
    """Returns the width of a safetensors dtype, which is the first number in its name. A BOOL is one byte."""
    return int(number[0]) if (number := re.search(r"\d+", dtype)) else 8


def _explain(path: Path, raw: bytes, file_bytes: int, error: SafetensorError) -> CheckpointError:
    """Rewords the library's error, which does not tell an unfinished download from a file that is too long."""
    if "not fully covered" in str(error):
        with suppress(TypeError, ValueError, RecursionError):  # the library takes some forms that no writer uses
            ends = (entry["data_offsets"][1] for name, entry in json.loads(raw[8:]).items() if name != "__metadata__")
            expected_bytes = len(raw) + max(ends, default=0)
            fault = "truncated" if file_bytes < expected_bytes else "damaged"
            return CheckpointError(f"{path} is {fault}: it has {file_bytes} bytes, not {expected_bytes}")
    return damaged(path, str(error).removeprefix("Error while deserializing header: "))
