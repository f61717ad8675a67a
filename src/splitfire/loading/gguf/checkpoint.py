"""Reads a GGUF's tensors under the original's names, and in its order."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splitfire.files import CONFIG, GGUF_TENSORS, damaged, read_json, reading
from splitfire.kernels.integer_matrix import IntegerMatrix
from splitfire.kernels.matrices import Quantised
from splitfire.loading.checkpoint import Checkpoint
from splitfire.loading.gguf.blocks import dequantised, reordered, scales_are_finite, unpack, unpack_mxfp4
from splitfire.loading.gguf.folder import small_files
from splitfire.loading.gguf.header import StoredTensor
from splitfire.loading.gguf.names import part_paths
from splitfire.loading.gguf.types import SERVED_FORMATS, SERVED_TYPES, TYPES
from splitfire.loading.gguf.views import View, read_views, usual_name
from splitfire.loading.tensor_file import CHUNK_BYTES, Bytes, Header, TensorFile, TensorInfo, all_finite, numpy_dtype


class GgufPart(TensorFile):
    """One file of a GGUF. Its header is given later, so that `status` is from before that was read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path):
            self.status = path.stat()

    def set_tensors(self, tensors: Mapping[str, StoredTensor]) -> None:
        infos = {
            name: TensorInfo(each.type, each.shape, each.offset, each.size_bytes) for name, each in tensors.items()
        }
        self.header = Header(b"", {}, infos)

    def chunks(self, name: str) -> Iterator[Bytes]:
        info = self.header.tensors[name]
        step = CHUNK_BYTES - CHUNK_BYTES % TYPES[info.dtype].block_bytes
        for start in range(0, info.size_bytes, step):
            yield self.read(name, start, min(start + step, info.size_bytes))


class GgufCheckpoint(Checkpoint):
    """`tensors` are the original's, with GGUF's types. The digest is of the stored ones, so the two differ."""

    described_by = "metadata"

    def __init__(self, path: Path) -> None:
        parts = [GgufPart(each) for each in part_paths(path)]
        folder = small_files(path)
        stored: dict[str, StoredTensor] = {}
        table = read_json(folder / GGUF_TENSORS)
        for part, listed in zip(parts, table["parts"], strict=True):
            own = {name: StoredTensor(kind, tuple(shape), offset) for name, (kind, shape, offset) in listed.items()}
            part.set_tensors(own)
            stored |= own
        super().__init__(path, parts)
        self._stored, self._architecture = stored, table["architecture"]
        self._views = read_views(str(path), self._architecture, read_json(folder / CONFIG), stored)
        self.tensors = {
            name: TensorInfo(view.type, view.shape, 0, SERVED_TYPES[view.type].size_bytes(math.prod(view.shape)))
            for name, view in self._views.items()
        }

    def digest(self) -> str:
        """Starts with the commonest type, since a gateway that refuses a worker shows how its digest starts."""
        values = Counter[str]()
        for tensor in self._stored.values():
            values[tensor.type] += math.prod(tensor.shape)
        return f"{max(sorted(values), key=values.__getitem__)}:{super().digest()}"

    def stored_name(self, name: str) -> str:
        return self._views[name].stored if name in self._views else usual_name(name, self._architecture)

    def read_block(self, name: str, rows: range, columns: range) -> NDArray[Any]:
        """Returns floats. A quantised tensor is multiplied out."""
        view = self._views[name]
        if len(rows) > (step := self._rows_at_a_time(view)) and len(columns) < view.shape[-1]:
            pieces = (self.read_block(name, rows[at : at + step], columns).copy() for at in range(0, len(rows), step))
            return np.concatenate(list(pieces))
        kind, data = self._stored[view.stored].type, self._read_rows(view, rows)
        values = dequantised(kind, data) if TYPES[kind].is_quantised else data.view(numpy_dtype(kind))
        if view.columns:
            values = values[:, view.columns(np.arange(columns.start, columns.stop))]
        else:
            values = values[:, columns.start : columns.stop]
        if view.negated_exponential:
            if not (values < 0).all():
                raise damaged(self.folder, f"the tensor {view.stored} must hold negative numbers")
            return np.asarray(np.log(-values.astype(np.float64)), np.float32)
        return values

    def read_integers(self, name: str, rows: range, columns: range) -> IntegerMatrix:
        view = self._views[name]
        if len(columns) < view.shape[-1]:  # one layer's part of Gemma 4's per-layer embeddings
            return unpack(view.type, self._strip(name, rows, columns, self._read_blocks))
        matrix, format = unpack(self._stored[view.stored].type, self._read_rows(view, rows)), SERVED_FORMATS[view.type]
        if not view.columns:
            return matrix
        order = view.columns(np.arange(0, matrix.inputs, format.scale_inputs)) // format.scale_inputs
        return reordered(matrix, format, order)

    def read_mxfp4(self, name: str, rows: range) -> Quantised:
        return unpack_mxfp4(self._read_rows(self._views[name], rows))

    def _read_blocks(self, name: str, rows: range, columns: range) -> Bytes:
        """Returns the bytes of some whole blocks of each row, in bounded extra memory."""
        view = self._views[name]
        first, end = map(TYPES[view.type].size_bytes, (columns.start, columns.stop))
        data, step = np.empty((len(rows), end - first), np.uint8), self._rows_at_a_time(view)
        for at in range(0, len(rows), step):
            data[at : at + step] = self._read_rows(view, rows[at : at + step])[:, first:end]
        return data

    def _rows_at_a_time(self, view: View) -> int:
        return max(CHUNK_BYTES // (4 * view.shape[-1]), 1)

    def _read_rows(self, view: View, rows: range) -> Bytes:
        stored, wanted = self._stored[view.stored], np.arange(rows.start, rows.stop)
        wanted = view.first_row + (view.rows(wanted) if view.rows else wanted)
        first, end, row_bytes = (
            int(wanted.min()),
            int(wanted.max()) + 1,
            TYPES[stored.type].size_bytes(stored.shape[-1]),
        )
        span = self._file_of[view.stored].read(view.stored, first * row_bytes, end * row_bytes).reshape(-1, row_bytes)
        return span[wanted - first] if view.rows else span

    def _all_finite(self, data: Bytes, dtype: str) -> bool:
        return scales_are_finite(dtype, data) if TYPES[dtype].is_quantised else all_finite(data, dtype)
