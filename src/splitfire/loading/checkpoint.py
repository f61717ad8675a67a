"""Reads a model's tensors by name, whether in one file, in shards, packed or in a GGUF."""

import json
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from splitfire.errors import CheckpointError
from splitfire.files import CONFIG, INDEX, MXFP4_BLOCKS, MXFP4_SCALES
from splitfire.kernels.integer_matrix import IntegerMatrix
from splitfire.kernels.matrices import MOST_MXFP4_EXPONENT, Quantised
from splitfire.kv.keys import digest
from splitfire.loading.gguf.names import is_gguf
from splitfire.loading.layouts import read_index, weight_names
from splitfire.loading.memos import remembered_digest
from splitfire.loading.packed.file import PackedFile
from splitfire.loading.packed.manifest import is_packed, verified_manifest
from splitfire.loading.tensor_file import (
    CHUNK_BYTES,
    DTYPES,
    Bytes,
    TensorFile,
    TensorInfo,
    WeightFile,
    all_finite,
    numpy_dtype,
)
from splitfire.loading.threads import ordered_map
from splitfire.process.progress import tracked

_STRIPS_A_PASS = 8  # 1 GiB of Gemma 4's per-layer embeddings


@dataclass(frozen=True)
class WeightScan:
    """What one pass over all of a checkpoint's tensors found. It is remembered, so a later start reads none."""

    digest: str  # of the tensors' names, dtypes, shapes and bytes, however they are stored
    not_finite: frozenset[str]  # the stored names of the tensors that hold a NaN or an infinity


class Checkpoint:
    """The tensors of a model's weight files. Only their headers are in memory."""

    described_by = CONFIG  # what its settings come from, for errors

    def __init__(self, folder: Path, files: Sequence[WeightFile]) -> None:
        self._scan: WeightScan | None = None
        self._strips: dict[tuple[str, range, range], NDArray[Any]] = {}  # at most one entry
        self._strips_lock = threading.Lock()
        self.folder = folder
        self.files = files
        self._file_of: dict[str, WeightFile] = {}
        for file in files:
            for name in file.header.tensors:
                if (other := self._file_of.setdefault(name, file)) is not file:
                    raise CheckpointError(f"tensor {name!r} is in both {other.path} and {file.path}")
        self.tensors: Mapping[str, TensorInfo] = {name: f.header.tensors[name] for name, f in self._file_of.items()}

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[Any]:
        """Returns a private, contiguous copy of a range of a tensor's first axis. Thread-safe."""
        if name not in self.tensors:
            raise CheckpointError(f"{self.folder} has no tensor {name!r}")
        info, file = self.tensors[name], self._file_of[name]
        if info.dtype not in DTYPES:
            raise CheckpointError(f"{file.path}: tensor {name!r} has the unsupported dtype {info.dtype!r}")
        height = info.shape[0] if info.shape else 1
        wanted = range(height)[rows]
        if wanted.step != 1:
            raise ValueError("rows must be consecutive")
        row_bytes = info.size_bytes // max(height, 1)
        data = file.read(name, wanted.start * row_bytes, (wanted.start + len(wanted)) * row_bytes)
        return data.view(numpy_dtype(info.dtype)).reshape((len(wanted), *info.shape[1:]) if info.shape else ())

    def read_block(self, name: str, rows: range, columns: range) -> NDArray[Any]:
        """Returns a block of a tensor, seen as a matrix with its last axis as columns, in bounded extra memory."""
        info, file = self.tensors[name], self._file_of[name]
        dtype, width = numpy_dtype(info.dtype), info.shape[-1]
        row_bytes = width * dtype.itemsize

        def whole_rows(start: int, stop: int) -> NDArray[Any]:
            return file.read(name, start * row_bytes, stop * row_bytes).view(dtype).reshape(-1, width)

        if len(columns) == width:
            return whole_rows(rows.start, rows.stop)
        block, step = np.empty((len(rows), len(columns)), dtype), max(CHUNK_BYTES // row_bytes, 1)
        for first in range(0, len(rows), step):
            some = rows[first : first + step]
            block[first : first + step] = whole_rows(some.start, some.stop)[:, columns.start : columns.stop]
        return block

    def read_strip(self, name: str, rows: range, columns: range) -> NDArray[Any]:
        """Does what `read_block` does, for a tensor whose equal strips of columns are asked for one after another.

        Any strip takes a pass over the whole rows, so its neighbours are kept, until `forget_strips`.
        """
        return self._strip(name, rows, columns, self.read_block)

    def _strip(
        self, name: str, rows: range, columns: range, read: Callable[[str, range, range], NDArray[Any]]
    ) -> NDArray[Any]:
        """Cuts a strip out of what `read` gives for it and its neighbours: their values, or their blocks' bytes."""
        width, step = self.tensors[name].shape[-1], _STRIPS_A_PASS * len(columns)
        start = columns.start - columns.start % step
        wide = range(start, min(start + step, width))
        with self._strips_lock:
            if (key := (name, rows, wide)) not in self._strips:
                self._strips.clear()
                self._strips[key] = read(*key)
            kept = self._strips[key]
            first, end = ((edge - start) * kept.shape[1] // len(wide) for edge in (columns.start, columns.stop))
            return kept[:, first:end].copy()

    def forget_strips(self) -> None:
        self._strips.clear()

    def read_integers(self, name: str, rows: range, columns: range) -> IntegerMatrix:
        """Returns whole blocks of a GGUF's quantised tensor, with their own codes and scales."""
        raise CheckpointError(f"{self.folder} is not a GGUF file")

    def read_mxfp4(self, name: str, rows: range) -> Quantised:
        """Returns whole rows of an MXFP4 tensor, by the name that it would have if it were not quantised."""
        scales, values = name + MXFP4_SCALES, name + MXFP4_BLOCKS
        groups, span = self.tensors[scales].shape[-1], range(rows.start, rows[-1] + 1)
        exponents = self.read_block(scales, span, range(groups)).view(np.uint8)[:: rows.step]
        if exponents.max() > MOST_MXFP4_EXPONENT:
            raise CheckpointError(f"{self.folder} is damaged: the tensor {scales} holds a NaN, or a scale too large")
        block_bytes = range(self.tensors[values].shape[-1])
        blocks = self.read_block(values, range(span.start * groups, span.stop * groups), block_bytes)
        pairs = blocks.reshape(len(span), -1)[:: rows.step].astype("<u2")
        return Quantised.from_mxfp4(((pairs | pairs << 4) & 0x0F0F).view(np.uint8), exponents)

    def stored_name(self, name: str) -> str:
        """Returns the name that one of `tensors` has, or would have, in the files."""
        return name

    def are_equal(self, first: str, second: str) -> bool:
        """Returns whether both tensors exist, and have the same type, shape and bytes."""
        ours, theirs = self.tensors.get(first), self.tensors.get(second)
        if not (ours and theirs) or (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            return False
        for start in range(0, ours.size_bytes, CHUNK_BYTES):
            stop = min(start + CHUNK_BYTES, ours.size_bytes)
            one, other = (self._file_of[name].read(name, start, stop) for name in (first, second))
            if not np.array_equal(one, other):
                return False
        return True

    def digest(self) -> str:
        return self.scan().digest

    def scan(self) -> WeightScan:
        """Returns the digest and the non-finite tensors. With no memo, it reads every file, and checks packed tiles."""

        def compute() -> bytes:
            names = sorted(self._file_of)
            sizes = [self._file_of[name].header.tensors[name].size_bytes for name in names]
            results = list(tracked("checking weights", ordered_map(self._scan_tensor, names), sizes))
            not_finite = [name for name, (_, finite) in zip(names, results, strict=True) if not finite]
            return json.dumps([digest(*(each for each, _ in results)).hex(), not_finite]).encode()

        if self._scan is None:
            content, not_finite = json.loads(remembered_digest([file.status for file in self.files], compute))
            self._scan = WeightScan(content, frozenset(not_finite))
        return self._scan

    def _scan_tensor(self, name: str) -> tuple[bytes, bool]:
        """Returns the tensor's digest, which is a stored format, and whether all of its values are finite."""
        info, hasher, finite = self._file_of[name].header.tensors[name], blake3(), True
        for chunk in self._file_of[name].chunks(name):
            hasher.update(chunk.data)
            finite = finite and self._all_finite(chunk, info.dtype)
        return digest(ascii((name, info.dtype, info.shape)).encode(), hasher.digest()), finite

    def _all_finite(self, data: Bytes, dtype: str) -> bool:
        return all_finite(data, dtype)


def open_checkpoint(folder: Path) -> Checkpoint:
    """Opens a model's weights, and checks the headers and a packed folder's copied files, but reads no tensor."""
    if is_gguf(folder):
        from splitfire.loading.gguf.checkpoint import GgufCheckpoint  # which extends Checkpoint

        return GgufCheckpoint(folder)
    if is_packed(folder):
        return Checkpoint(folder, [PackedFile(folder, member) for member in verified_manifest(folder).weights])
    return Checkpoint(folder, open_ordinary_files(folder))


def open_ordinary_files(folder: Path) -> list[TensorFile]:
    files = {name: TensorFile(folder / name) for name in weight_names(folder)}
    for tensor, shard in read_index(folder).items():
        if tensor not in files[shard].header.tensors:
            raise CheckpointError(f"{folder / shard} lacks tensor {tensor!r}, which {INDEX} places there")
    return list(files.values())
