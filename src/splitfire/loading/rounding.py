"""Gives a shard its rows of a matrix that `--quantization` rounds, or that `pack` has already rounded.

Column factors depend on every row, so each rank reads the whole matrix, and all TP sizes get the same bytes.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from splitfire.errors import CheckpointError, ConfigError
from splitfire.kernels.cpu import abi
from splitfire.kernels.cpu.quantiser import column_factors, quantise
from splitfire.kernels.integer_matrix import IntegerMatrix
from splitfire.loading.checkpoint import Checkpoint
from splitfire.loading.reading import read_matrices, read_vector
from splitfire.models.weights import Slice, Weight


def rounded_matrices(checkpoint: Checkpoint, weight: Weight) -> Iterator[IntegerMatrix]:
    """Yields each member's matrix, in the format that the weight asks for."""
    assert weight.rounded
    try:
        abi.library()
    except OSError as error:
        raise ConfigError(
            f"--quantization needs the native kernels: install a C++ compiler, then reinstall Splitfire ({error})"
        ) from error
    format, norm, rows = weight.rounded.format, weight.rounded.input_norm, _own_rows(weight)
    gains = read_vector(checkpoint, norm) if norm else None
    for whole in read_matrices(checkpoint, replace(weight, slices=weight.rounded.whole, rounded=None)):
        assert isinstance(whole, np.ndarray)
        yield quantise(whole if len(rows) == len(whole) else whole[rows], format, column_factors(whole, gains))


def stored_matrices(checkpoint: Checkpoint, weight: Weight) -> Iterator[IntegerMatrix]:
    """Yields each member's matrix from a folder that `pack --quantization` wrote."""
    assert weight.rounded
    assert weight.matrix
    rows, (rows_name, columns_name) = _own_rows(weight), weight.rounded_tensors
    first, end = int(rows.min()), int(rows.max()) + 1
    _, height, row_bytes = checkpoint.tensors[rows_name].shape
    for member in weight.members:
        block = checkpoint.read_block(
            rows_name, range(member * height + first, member * height + end), range(row_bytes)
        )
        (columns,) = checkpoint.read(columns_name, slice(member, member + 1))
        try:
            matrix = IntegerMatrix.from_rows(weight.rounded.format, block[rows - first], weight.matrix.inputs, columns)
        except CheckpointError as error:
            raise CheckpointError(f"{checkpoint.folder} is damaged in the tensor {rows_name}: {error}") from None
        yield matrix


def _own_rows(weight: Weight) -> NDArray[np.intp]:
    """Returns where the shard's rows are in the whole matrix."""
    assert weight.rounded

    def outputs(piece: Slice) -> range:
        return piece.columns if weight.transposed else piece.rows

    def place(piece: Slice) -> NDArray[np.intp]:
        own, start = outputs(piece), 0
        for whole in wholes:
            if whole.tensor == piece.tensor and own.start in outputs(whole):
                return start + outputs(whole).index(own.start) + np.arange(len(own))
            start += len(outputs(whole))
        return np.arange(len(own))  # it has none

    wholes = weight.rounded.whole
    return np.concatenate([place(piece) for piece in weight.slices])
