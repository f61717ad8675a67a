"""Reads a weight's slices, one matrix at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splitfire.kernels.integer_matrix import IntegerMatrix
from splitfire.kernels.matrices import Quantised, Unencoded
from splitfire.kernels.shapes import MXFP4
from splitfire.loading.checkpoint import Checkpoint
from splitfire.loading.tensor_file import numpy_dtype
from splitfire.models.quantisation import INT4_PER_WORD, Scheme
from splitfire.models.weights import Slice, Weight


def read_vector(checkpoint: Checkpoint, weight: Weight) -> NDArray[np.float32]:
    slices = (each for member in weight.members for each in weight.slices_of(member))
    parts = [_floats(checkpoint, each).astype(np.float32) for each in slices]
    values = np.concatenate(parts).T.ravel() if weight.transposed else np.concatenate(parts, axis=None)
    if weight.offset:  # adding 0 would lose the sign of -0
        values = values + np.float32(weight.offset)
    return np.asarray(values * np.float32(weight.factor), np.float32)


def read_matrices(checkpoint: Checkpoint, weight: Weight) -> Iterator[Unencoded]:
    """Yields each member's matrix, as [rows, inputs]."""

    def joined(parts: list[NDArray[Any]]) -> NDArray[Any]:
        parts = [part.T for part in parts] if weight.transposed else parts
        return np.concatenate(parts) if len(parts) > 1 else parts[0]

    groups = weight.matrix.quantisation if weight.matrix else None
    for member in weight.members:
        slices = list(weight.slices_of(member))
        if weight.gguf_format:
            parts = [checkpoint.read_integers(each.tensor, each.rows, each.columns) for each in slices]
            yield IntegerMatrix.join(parts) if len(parts) > 1 else parts[0]
        elif groups == MXFP4:
            halves = [checkpoint.read_mxfp4(each.tensor, each.rows) for each in slices]
            yield Quantised(joined([each.values for each in halves]), joined([each.scales for each in halves]))
        elif groups and (scheme := slices[0].scheme):
            steps = (groups.group_inputs, 1) if weight.transposed else (1, groups.group_inputs)
            values = joined([_codes(checkpoint, each, scheme) for each in slices])
            yield Quantised(values, joined([_scales(checkpoint, each, scheme, *steps) for each in slices]))
        elif weight.is_table:
            (strip,) = slices
            values = checkpoint.read_strip(strip.tensor, strip.rows, strip.columns)
            yield values.astype(numpy_dtype(weight.dtype), copy=False)
        else:
            yield joined([_floats(checkpoint, each).astype(numpy_dtype(weight.dtype), copy=False) for each in slices])


def _floats(checkpoint: Checkpoint, piece: Slice) -> NDArray[Any]:
    if piece.scheme is None:
        rows, columns = piece.rows, piece.columns
        block = checkpoint.read_block(piece.tensor, range(rows.start, rows.stop), range(columns.start, columns.stop))
        return block[:: rows.step, :: columns.step]
    return _codes(checkpoint, piece, piece.scheme).astype(np.float32) * _scales(checkpoint, piece, piece.scheme, 1, 1)


def _codes(checkpoint: Checkpoint, piece: Slice, scheme: Scheme) -> NDArray[Any]:
    """Returns FP8 values, or int4 values in an int8 each."""
    name, columns = piece.tensor + scheme.value_suffix, piece.columns
    if scheme.kind == "fp8":
        return checkpoint.read_block(name, piece.rows, columns)
    words = range(columns.start // INT4_PER_WORD, -(-columns.stop // INT4_PER_WORD))
    pairs = checkpoint.read_block(name, piece.rows, words).view(np.uint8)
    # Stored as value + 8, low nibble first.
    values = np.stack((pairs & 15, pairs >> 4), axis=-1).reshape(len(pairs), -1).view(np.int8) - np.int8(8)
    return values[:, columns.start % INT4_PER_WORD :][:, : len(columns)]


def _scales(checkpoint: Checkpoint, piece: Slice, scheme: Scheme, down: int, across: int) -> NDArray[np.float32]:
    """Returns the scale of every `down`th row and `across`th column of the slice."""
    name = piece.tensor + scheme.scale_suffix
    height = piece.shape[-2]
    rows = np.arange(piece.rows.start, piece.rows.stop, down) % height // scheme.block_rows
    columns = np.arange(piece.columns.start, piece.columns.stop, across) // scheme.block_inputs
    if len(piece.shape) == 3:  # the slice is within one expert of a stack
        expert = piece.rows.start // height
        stored = checkpoint.read(name, slice(expert, expert + 1)).reshape(scheme.scale_shape(*piece.shape[1:]))
        return stored.astype(np.float32)[np.ix_(rows, columns)]
    first, last = int(rows[0]), int(rows[-1])
    stored = checkpoint.read(name, slice(first, last + 1)).reshape(last + 1 - first, -1)
    return stored.astype(np.float32)[np.ix_(rows - first, columns)]
