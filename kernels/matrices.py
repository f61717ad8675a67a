"""What a back end is given to encode."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splitfire.errors import CheckpointError
from splitfire.kernels.integer_matrix import IntegerMatrix
from splitfire.kernels.shapes import MatrixShape

_STORED_DTYPES = {"int4": "int8", "fp8": "float8_e4m3fn"}


@dataclass(frozen=True)
class Quantised:
    """One matrix. A weight is its value times the scale of its row and its group of inputs."""

    values: NDArray[Any]  # [rows, inputs]: int8 from -8 to 7, or float8_e4m3fn
    scales: NDArray[Any]  # [rows, groups], of any float type; a back end may drop the repeats that group_rows promises


Unencoded = NDArray[Any] | Quantised | IntegerMatrix  # an array is [rows, inputs], in bf16, fp16 or fp32


def checked(matrices: Iterable[Unencoded], shape: MatrixShape) -> Iterator[Unencoded]:
    """Yields the same matrices, once each is seen to fit the stack: native code trusts the shape."""
    count, dtypes = 0, set()
    for count, matrix in enumerate(matrices, 1):
        if count > shape.count:
            break
        if isinstance(matrix, IntegerMatrix):
            if (matrix.format, len(matrix.codes), matrix.inputs) != (shape.integers, shape.rows, shape.inputs):
                raise ValueError(f"a matrix of {matrix.codes.shape} in {matrix.format.name} does not fit {shape}")
            yield matrix
            continue
        values = _quantised_values(matrix, shape) if isinstance(matrix, Quantised) else matrix
        same_kind = not shape.integers and isinstance(matrix, Quantised) == bool(shape.quantisation)
        if values.shape != (shape.rows, shape.inputs) or not same_kind:
            raise ValueError(f"a matrix of {values.shape} in {values.dtype} does not fit {shape}")
        dtypes.add(values.dtype.name)
        if len(dtypes) > 1:
            raise ValueError(f"the matrices of one stack mix {' and '.join(sorted(dtypes))}")
        yield matrix
    if count != shape.count:
        raise ValueError(f"too {'many' if count > shape.count else 'few'} matrices for {shape}")


def _quantised_values(matrix: Quantised, shape: MatrixShape) -> NDArray[Any]:
    if rule := shape.quantisation:
        scales = (shape.rows, -(-shape.inputs // rule.group_inputs))
        if matrix.values.dtype.name != _STORED_DTYPES[rule.kind] or matrix.scales.shape != scales:
            raise ValueError(f"{matrix.values.dtype} values with scales of {matrix.scales.shape} do not fit {shape}")
        if rule.group_inputs % 32 and rule.group_inputs < shape.inputs:
            raise ValueError(f"groups of inputs must be multiples of 32 in {shape}")
        # Neither would survive unpacking, and would then give a wrong answer rather than an error.
        if rule.kind == "fp8" and (matrix.values.view(np.uint8) & 0x7F).max() == 0x7F:
            raise CheckpointError("an FP8 weight is NaN")
        if rule.kind == "int4" and (matrix.values.min() < -8 or matrix.values.max() > 7):
            raise CheckpointError("an int4 weight is outside -8 to 7")
    return matrix.values
