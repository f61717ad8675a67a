"""Integer formats, widened to fp32 at each use. This defines what their codes mean; inputs are not rounded.

A matrix is stored as its column factors, if it is rotated, and then as `IntegerMatrix.to_rows` gives it.
"""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from splitfire.kernels.cache import Bytes
from splitfire.kernels.integer_matrix import IntegerMatrix
from splitfire.kernels.integers import IntegerFormat
from splitfire.kernels.matrices import Unencoded, checked
from splitfire.kernels.shapes import MatrixShape


def encode_integers(matrices: Iterable[Unencoded], shape: MatrixShape) -> Bytes:
    parts = []
    for matrix in checked(matrices, shape):
        assert isinstance(matrix, IntegerMatrix)
        parts += [] if matrix.columns is None else [matrix.columns.view(np.uint8)]
        parts.append(matrix.to_rows().ravel())
    return np.concatenate(parts)


class IntegerStack:
    """A stack of matrices in an integer format. Indexing it widens one matrix to fp32."""

    def __init__(self, encoded: Bytes, shape: MatrixShape, format: IntegerFormat) -> None:
        self._matrices, self._shape, self._format = encoded.reshape(shape.count, -1), shape, format

    def __getitem__(self, index: int) -> Tensor:
        shape, format = self._shape, self._format
        columns, rows = np.split(self._matrices[index], [4 * shape.inputs * format.rotated])
        factors = columns.view(np.float32) if format.rotated else None
        matrix = IntegerMatrix.from_rows(format, rows.reshape(shape.rows, -1), shape.inputs, factors)
        return torch.from_numpy(matrix.dequantised())
