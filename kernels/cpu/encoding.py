"""Lays a stack of matrices out as src/layout.h describes, one matrix at a time."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from splitfire.kernels.cache import Bytes
from splitfire.kernels.cpu import abi
from splitfire.kernels.cpu.integers import integer_encoder
from splitfire.kernels.cpu.layout import FORMATS, GROUP_INPUTS, header_bytes, shares_scales
from splitfire.kernels.integer_matrix import IntegerMatrix
from splitfire.kernels.matrices import Quantised, Unencoded, checked
from splitfire.kernels.shapes import MatrixShape

LAYOUT_VERSION = 3  # of src/layout.h: raising it makes the weight cache rebuild its entries

Encoder = Callable[[int | None], int]  # writes one matrix at an address and returns its size; with None, only measures


def encode_stack(matrices: Iterable[Unencoded], shape: MatrixShape, packed: bool) -> Bytes:
    head = [shape.count]
    end = header_bytes(shape)
    encoded = np.zeros(0, np.uint8)
    for matrix in checked(matrices, shape):
        encode = _encoder(matrix, shape, packed)
        if not encoded.size:  # what packing leaves untouched costs no memory
            encoded = np.zeros(end + shape.count * encode(None), np.uint8)
        if not (size := encode(encoded[end:].ctypes.data)):
            raise MemoryError("no memory to pack a matrix in")
        head.append(end)
        end += size
    encoded[: 8 * len(head)].view(np.int64)[:] = head
    return encoded[:end]


def _encoder(matrix: Unencoded, shape: MatrixShape, packed: bool) -> Encoder:
    if isinstance(matrix, IntegerMatrix):
        return integer_encoder(matrix, shape)
    if isinstance(matrix, Quantised):
        return _quantised_encoder(matrix, shape)
    kind = FORMATS["packed" if packed and matrix.dtype.name == "bfloat16" else matrix.dtype.name].code
    values = np.ascontiguousarray(matrix).ctypes  # which keeps the array alive
    return partial(abi.library().sf_encode, kind, shape.outputs, shape.inputs, shape.gated, values)


def _quantised_encoder(matrix: Quantised, shape: MatrixShape) -> Encoder:
    rule = shape.quantisation
    assert rule
    groups = -(-min(rule.group_inputs, shape.inputs) // GROUP_INPUTS)
    scaling = abi.Scaling(groups, rule.scale_bits // 8, shares_scales(shape))
    scales = np.ascontiguousarray(matrix.scales, np.float32).ctypes
    layout = (FORMATS[rule.kind].code, shape.outputs, shape.inputs, shape.gated, scaling)
    return partial(abi.library().sf_encode_quantised, *layout, scales, np.ascontiguousarray(matrix.values).ctypes)
