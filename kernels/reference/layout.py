"""The reference back end's weight formats and memory. All is fp32 and unpadded, but for quantised matrices.

For its working memory, it is allowed what the native back end takes.
"""

from splitfire.kernels.cpu.layout import copier_bytes, reduction_bytes, scratch_bytes
from splitfire.kernels.formats import FLOAT_BYTES, MatrixFormat, ceil_div
from splitfire.kernels.shapes import MatrixShape
from splitfire.kv.keys import BLOCK_TOKENS
from splitfire.kv.spec import KvShape

__all__ = ["FORMATS", "copier_bytes", "kv_page_bytes", "reduction_bytes", "row_bytes", "scale_bytes", "scratch_bytes"]


def scale_bytes(shape: MatrixShape) -> int:
    """Returns the size of one matrix's scales, if it has any."""
    if not (rule := shape.quantisation):
        return 0
    return ceil_div(shape.rows, rule.group_rows) * ceil_div(shape.inputs, rule.group_inputs) * rule.scale_bits // 8


def _stack_bytes(descriptor: MatrixFormat, shape: MatrixShape) -> int:
    return shape.count * (descriptor.value_bytes(shape) + scale_bytes(shape))


def _integer_bytes(_: MatrixFormat, shape: MatrixShape) -> int:
    assert shape.integers
    columns_bytes = FLOAT_BYTES * shape.inputs * shape.integers.rotated
    return shape.count * (columns_bytes + shape.rows * shape.integers.row_bytes(shape.inputs))


FORMATS = {
    **dict.fromkeys(
        ("bfloat16", "float16", "float32", "packed"), MatrixFormat(0, 32, (1, 1), FLOAT_BYTES, _stack_bytes)
    ),
    "int4": MatrixFormat(1, 4, (1, 2), FLOAT_BYTES, _stack_bytes),
    "fp8": MatrixFormat(2, 8, (1, 1), FLOAT_BYTES, _stack_bytes),
    "integers": MatrixFormat(3, 8, (1, 1), FLOAT_BYTES, _integer_bytes),
    "mxfp4": MatrixFormat(4, 4, (1, 2), FLOAT_BYTES, _stack_bytes),
}


def kv_page_bytes(shape: KvShape) -> int:
    return shape.layers * shape.heads * BLOCK_TOKENS * shape.token_bytes(FLOAT_BYTES)


def row_bytes(width: int) -> int:
    return width * FLOAT_BYTES
