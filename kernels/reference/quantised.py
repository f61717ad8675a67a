"""Quantised matrices as they are stored: all the scales, without repeats, and then all the values."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from splitfire.kernels.cache import Bytes
from splitfire.kernels.matrices import Quantised, Unencoded, checked
from splitfire.kernels.reference import layout
from splitfire.kernels.shapes import MatrixShape, Quantisation

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)
_SCALE_DTYPES = {8: torch.uint8, 16: torch.bfloat16, 32: torch.float32}


def encode_quantised(matrices: Iterable[Unencoded], shape: MatrixShape, rule: Quantisation) -> Bytes:
    scale_bytes, row_bytes = _sizes(shape, rule)
    encoded = np.zeros(shape.count * (scale_bytes + shape.rows * row_bytes), np.uint8)
    scales = encoded[: shape.count * scale_bytes].reshape(shape.count, scale_bytes)
    values = encoded[shape.count * scale_bytes :].reshape(shape.count, shape.rows, row_bytes)
    for index, matrix in enumerate(checked(matrices, shape)):
        assert isinstance(matrix, Quantised)
        scales[index] = matrix.kept_scales(rule).ravel().view(np.uint8)
        stored = matrix.values.view(np.uint8)
        if rule.kind != "fp8":  # two to a byte, the first in the low nibble
            values[index] = stored[:, ::2] & 15
            values[index, :, : shape.inputs // 2] |= stored[:, 1::2] << 4
        else:
            values[index] = stored
    return encoded


class QuantisedStack:
    """A stack of quantised matrices. Indexing it widens one matrix to fp32."""

    def __init__(self, encoded: Tensor, shape: MatrixShape, rule: Quantisation) -> None:
        scale_bytes, row_bytes = _sizes(shape, rule)
        scales = encoded[: shape.count * scale_bytes].view(_SCALE_DTYPES[rule.scale_bits])
        self._scales = scales.view(shape.count, -(-shape.rows // rule.group_rows), -1)
        self._values = encoded[shape.count * scale_bytes :].view(shape.count, shape.rows, row_bytes)
        self._shape, self._rule = shape, rule

    def __getitem__(self, index: int) -> Tensor:
        shape, rule = self._shape, self._rule
        scales = self._scales[index]
        if rule.kind == "mxfp4":
            pairs, scales = self._values[index].long(), (scales.int() << 23).view(torch.float32)
            values = torch.tensor(_E2M1)[torch.stack((pairs & 15, pairs >> 4), -1).flatten(1)]
        elif rule.kind == "int4":
            pairs = self._values[index].view(torch.int8)
            values = (torch.stack((pairs << 4, pairs), -1) >> 4).flatten(1)[:, : shape.inputs]
        else:
            values = self._values[index].view(torch.float8_e4m3fn)
        scales = scales.float()[torch.arange(shape.rows) // rule.group_rows]
        return values.float() * scales[:, torch.arange(shape.inputs) // rule.group_inputs]


def _sizes(shape: MatrixShape, rule: Quantisation) -> tuple[int, int]:
    """Returns the bytes of one matrix's scales, and of one row of its values."""
    return layout.scale_bytes(shape), layout.FORMATS[rule.kind].value_bytes(shape) // shape.rows
