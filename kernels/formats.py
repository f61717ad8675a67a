"""The bytes that each back end takes for a matrix, a KV page and a buffer. Tests hold the back ends to these."""

from dataclasses import dataclass
from enum import Enum, auto

from splitfire.kernels.cuda import layout as gpu_layout
from splitfire.kv.keys import BLOCK_TOKENS
from splitfire.kv.spec import KvShape
from splitfire.models.spec import Quantisation
from splitfire.models.tensors import MatrixShape

FLOAT_BYTES = 4
WAVE_ROWS = 528  # the most choices of experts that the native back end works on at once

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
    REFERENCE = auto()  # fp32, but for quantised matrices
    GPU = auto()  # matrices as in gpu_layout.py; pages and buffers are not padded


@dataclass(frozen=True)
class Storage:
    backend: Backend = Backend.NATIVE
    packed: bool = True

    def matrix_bytes(self, shape: MatrixShape, dtype: str = "BF16") -> int:
        """`dtype` is that of the values, unless they are quantised, as safetensors spells it."""
        rule = shape.quantisation
        if self.backend is Backend.REFERENCE:
            return shape.count * (
                _plain_quantised_bytes(shape, rule) if rule else shape.rows * shape.inputs * FLOAT_BYTES
            )
        if self.backend is Backend.GPU:
            return gpu_layout.matrix_bytes(shape, dtype, self.packed)
        rows = _padded(shape.rows, _PANEL_ROWS)
        values = rows * _padded(shape.inputs, _GROUP_INPUTS)
        if rule:
            scales = -(-shape.inputs // rule.group_inputs) * (2 * rows // _PANEL_ROWS if shares_scales(shape) else rows)
            size_bytes = (values * (4 if rule.kind == "int4" else 8) + scales * rule.scale_bits) // 8
        else:
            size_bytes = values * (4 if dtype == "F32" else 2)
            if self.packed and dtype == "BF16":
                lists_bytes = rows // _PANEL_ROWS * _PALETTE_BYTES + int(values * _ESCAPED_SHARE) * _ESCAPE_BYTES
                size_bytes = min(size_bytes, values * 12 // 8 + lists_bytes)
        return _padded(8 * (1 + shape.count), _LINE_BYTES) + shape.count * _padded(
            _LINE_BYTES + size_bytes, _LINE_BYTES
        )

    def page_bytes(self, shape: KvShape) -> int:
        units = shape.layers * shape.heads
        if self.backend is Backend.NATIVE:
            values = 0 if shape.values_in_keys else _padded(shape.value_dim, _PANEL_ROWS)
            width = _padded(shape.key_dim, _GROUP_INPUTS) + values
            return (units | 1) * BLOCK_TOKENS * width * 2
        return units * BLOCK_TOKENS * shape.stored_dim * (FLOAT_BYTES if self.backend is Backend.REFERENCE else 2)

    def row_bytes(self, width: int) -> int:
        """Of an activation buffer."""
        if self.backend is Backend.NATIVE:
            return _padded(width * FLOAT_BYTES, _LINE_BYTES) | _LINE_BYTES
        return width * FLOAT_BYTES

    def staged_bytes(self, inputs: int) -> int:
        """The copy that a product makes of one row, at most."""
        return _padded(inputs, _SPAN_INPUTS) * FLOAT_BYTES


def shares_scales(shape: MatrixShape) -> bool:
    """Whether one scale serves each half of a native panel. A gated matrix's second half may start inside a block."""
    half, rule = _PANEL_ROWS // 2, shape.quantisation
    return rule is not None and rule.group_rows % half == 0 and not (shape.gated and shape.outputs % half)


def _plain_quantised_bytes(shape: MatrixShape, rule: Quantisation) -> int:
    scales = -(-shape.rows // rule.group_rows) * -(-shape.inputs // rule.group_inputs)
    return shape.rows * (-(-shape.inputs // 2) if rule.kind == "int4" else shape.inputs) + scales * rule.scale_bits // 8


def _padded(size: int, unit: int) -> int:
    return size + -size % unit
