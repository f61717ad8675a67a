"""Lays a stack of matrices out as src/layout.h describes, one matrix at a time."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from splitfire.kernels.cache import Bytes
from splitfire.kernels.cpu import abi
from splitfire.kernels.cpu.layout import FORMATS, GROUP_INPUTS, header_bytes, shares_scales
from splitfire.kernels.matrices import Quantised, Unencoded, checked
from splitfire.kernels.shapes import MatrixShape

LAYOUT_VERSION = 3  # of src/layout.h: raising it makes the weight cache rebuild its entries


def encode_stack(matrices: Iterable[Unencoded], shape: MatrixShape, packed: bool) -> Bytes:
    head = [shape.count]
    end = header_bytes(shape)
    encoded = np.zeros(0, np.uint8)
    for matrix in checked(matrices, shape):
        values = np.ascontiguousarray(matrix.values if isinstance(matrix, Quantised) else matrix)
        if isinstance(matrix, Quantised):
            encode = _quantised_encoder(matrix, shape)
        else:
            kind = FORMATS["packed" if packed and values.dtype.name == "bfloat16" else values.dtype.name].code
            encode = partial(abi.library().sf_encode, kind, shape.outputs, shape.inputs, shape.gated)
        if not encoded.size:  # what packing leaves untouched costs no memory
            encoded = np.zeros(end + shape.count * encode(None, None), np.uint8)
        if not (size := encode(values.ctypes.data, encoded[end:].ctypes.data)):
            raise MemoryError("no memory to pack a matrix in")
        head.append(end)
        end += size
    encoded[: 8 * len(head)].view(np.int64)[:] = head
    return encoded[:end]


def _quantised_encoder(matrix: Quantised, shape: MatrixShape) -> Callable[[int | None, int | None], int]:
    rule = shape.quantisation
    assert rule
    groups = -(-min(rule.group_inputs, shape.inputs) // GROUP_INPUTS)
    scaling = abi.Scaling(groups, rule.scale_bits // 8, shares_scales(shape))
    scales = np.ascontiguousarray(matrix.scales, np.float32).ctypes  # which keeps the array alive
    layout = (FORMATS[rule.kind].code, shape.outputs, shape.inputs, shape.gated, scaling)
    return partial(abi.library().sf_encode_quantised, *layout, scales)
