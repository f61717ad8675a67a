"""What a back end is given to encode."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splitfire.errors import CheckpointError
from splitfire.kernels.integer_matrix import IntegerMatrix
from splitfire.kernels.shapes import MXFP4, MatrixShape, Quantisation

_STORED_DTYPES = {"int4": "int8", "fp8": "float8_e4m3fn", "mxfp4": "float4_e2m1fn"}
MOST_MXFP4_EXPONENT = 252  # of an E8M0 scale. Above it, a weight may be too large for a float


@dataclass(frozen=True)
class Quantised:
    """One matrix. A weight is its value times the scale of its row and its group of inputs."""

    values: NDArray[Any]  # [rows, inputs]: int8 from -8 to 7, float8_e4m3fn or float4_e2m1fn
    scales: NDArray[Any]  # [rows, groups], of any float type; a back end may drop the repeats that group_rows promises

    @staticmethod
    def from_mxfp4(codes: NDArray[np.uint8], exponents: NDArray[np.uint8]) -> "Quantised":
        """Takes E2M1 codes, one to a byte, and E8M0 scales. The two least, under 2**-125, count as zero."""
        from ml_dtypes import float4_e2m1fn  # slow to import

        bits = np.where(exponents < 2, 0, exponents).astype(np.uint32) << 23
        return Quantised(codes.view(float4_e2m1fn), bits.view(np.float32))

    def kept_scales(self, rule: Quantisation) -> NDArray[Any]:
        """Returns the scales without repeats: in fp32, in bf16, or as the exponents of their floats."""
        from ml_dtypes import bfloat16

        scales = self.scales[:: rule.group_rows]
        if rule.scale_bits == 8:
            return (scales.astype(np.float32).view(np.uint32) >> 23).astype(np.uint8)
        return scales.astype(bfloat16 if rule.scale_bits == 16 else np.float32)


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
        if rule.kind == "mxfp4" and (rule != MXFP4 or shape.inputs % rule.group_inputs):
            raise ValueError(f"MXFP4 has whole groups of 32 inputs, unlike {shape}")
        # None of these would survive unpacking, and would then give a wrong answer rather than an error.
        if rule.kind == "fp8" and (matrix.values.view(np.uint8) & 0x7F).max() == 0x7F:
            raise CheckpointError("an FP8 weight is NaN")
        if rule.kind == "int4" and (matrix.values.min() < -8 or matrix.values.max() > 7):
            raise CheckpointError("an int4 weight is outside -8 to 7")
        if rule.kind == "mxfp4" and not matrix.scales.max() <= 2.0 ** (MOST_MXFP4_EXPONENT - 127):
            raise CheckpointError("an MXFP4 scale is NaN, or too large for its weights to be finite")
    return matrix.values
