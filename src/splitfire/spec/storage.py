"""The bytes that each back end takes for a matrix, a KV page and a buffer. Tests hold the back ends to these."""

from dataclasses import dataclass
from enum import Enum, auto

from splitfire.spec.keys import BLOCK_TOKENS
from splitfire.spec.model import KvShape
from splitfire.spec.tensors import MatrixShape

FLOAT_BYTES = 4

# Of kernels/cpu/src/layout.h.
_PANEL_ROWS = 32
_GROUP_INPUTS = 4
_SPAN_INPUTS = 512
_LINE_BYTES = 64
_PALETTE_BYTES = 24  # with the end of its panel's list of escapes
_ESCAPE_BYTES = 4
_ESCAPED_SHARE = 0.00015  # of trained weights. It is the only term that depends on their values


class Backend(Enum):
    NATIVE = auto()
    REFERENCE = auto()  # it widens everything to fp32
    GPU = auto()  # the native weights, with pages and buffers that are not padded


@dataclass(frozen=True)
class Storage:
    backend: Backend = Backend.NATIVE
    packed: bool = True

    def matrix_bytes(self, shape: MatrixShape, dtype: str = "BF16") -> int:
        """`dtype` is that of the values, unless they are quantised, as safetensors spells it."""
        if self.backend is Backend.REFERENCE:
            return shape.count * shape.rows * shape.inputs * FLOAT_BYTES
        rows = _padded(shape.rows, _PANEL_ROWS)
        values = rows * _padded(shape.inputs, _GROUP_INPUTS)
        if quantisation := shape.quantisation:
            groups = -(-shape.inputs // quantisation.group_inputs)
            scales = groups * (rows if quantisation.group_rows == 1 else 2 * rows // _PANEL_ROWS)
            size_bytes = (values * (4 if quantisation.kind == "int4" else 8) + scales * quantisation.scale_bits) // 8
        else:
            size_bytes = values * (4 if dtype == "F32" else 2)
            if self.packed and dtype == "BF16":
                lists_bytes = rows // _PANEL_ROWS * _PALETTE_BYTES + int(values * _ESCAPED_SHARE) * _ESCAPE_BYTES
                size_bytes = min(size_bytes, values * 12 // 8 + lists_bytes)
        return _padded(8 * (1 + shape.count), _LINE_BYTES) + shape.count * (_LINE_BYTES + size_bytes)

    def page_bytes(self, shape: KvShape) -> int:
        units = shape.layers * shape.heads
        if self.backend is Backend.NATIVE:
            width = _padded(shape.key_width, _GROUP_INPUTS) + _padded(shape.value_width, _PANEL_ROWS)
            return (units | 1) * BLOCK_TOKENS * width * 2
        return units * BLOCK_TOKENS * shape.stored_width * (FLOAT_BYTES if self.backend is Backend.REFERENCE else 2)

    def row_bytes(self, width: int) -> int:
        """Of an activation buffer."""
        if self.backend is Backend.NATIVE:
            return _padded(width * FLOAT_BYTES, _LINE_BYTES) | _LINE_BYTES
        return width * FLOAT_BYTES

    def staged_bytes(self, inputs: int) -> int:
        """The copy that a product makes of one row, at most."""
        return _padded(inputs, _SPAN_INPUTS) * FLOAT_BYTES if self.backend is Backend.NATIVE else 0


def _padded(size: int, unit: int) -> int:
    return size + -size % unit
