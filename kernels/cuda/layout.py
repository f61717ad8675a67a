"""The GPU back end's weight formats, how it cuts its work up, and the memory that follows. It imports no arrays."""

from collections.abc import Sequence
from itertools import accumulate

from splitfire.kernels.formats import ESCAPED_SHARE, FLOAT_BYTES, MatrixFormat, round_values
from splitfire.kernels.shapes import (
    AttentionOp,
    DeltaNetOp,
    ExchangeOp,
    ExpertsOp,
    MatmulOp,
    MatrixShape,
    Operation,
    Workload,
)
from splitfire.kv.keys import BLOCK_TOKENS, blocks_for
from splitfire.kv.spec import KvShape

TILE = 64  # rows and inputs of a tile of weights. A panel is a row of tiles
STRETCH_TILES = 8  # a matmul can start at any multiple of this many tiles into a panel
SPAN_TOKENS = 512  # attention sums each span of positions by itself, then merges the spans in order

MAX_SPLITS = 8  # of a matmul's inputs
BUSY_PROGRAMS = 256  # about two for each of an H100's multiprocessors
PARTIAL_VALUES = 4 << 20  # the sums of all splits that run side by side
UNPACK_ROWS = 512  # above this, a matrix may be unpacked once rather than by each tile of rows

# Large intermediates are made a strip of the matrix's rows at a time. Strips grow with the step, to keep a GPU full.
STRIP_UNIT = 4 * TILE
_STRIP_BYTES = 32 << 20
_UNPACKED_BYTES_A_ROW = 32 << 10
_LEAST_RESULT_COLUMNS = 1024  # each strip reads the experts' inputs again

_UNIT_BYTES = 4  # beside each line that is staged as fp16
_MAX_SPANS = 8192
_SPANS_BYTES = 96 << 20
STAGING_BYTES = 4 << 20  # at most, for each direction in which a pool's pages are copied, and again in pinned memory
EXCHANGE_BYTES = 96 << 20  # of scratch memory, for one round of an all-gather or an all-reduce
_ROUND_VALUES, _ROUND_VALUES_PER_ROW = 8 << 20, 2048  # at most, in a round of the exchanges within an MoE
_SMALL_BUFFERS_BYTES = 1 << 20  # lists of work, and alignment


def ceil_div(size: int, unit: int) -> int:
    return -(-size // unit)


def padded(size: int, unit: int = TILE) -> int:
    return size + -size % unit


def stretches(shape: MatrixShape) -> int:
    """Returns the number of stretches in each panel."""
    return ceil_div(shape.inputs, STRETCH_TILES * TILE)


def scale_grid(shape: MatrixShape) -> tuple[int, int]:
    """Returns the words of scales that a quantised matrix has for each group of rows, and its groups of rows."""
    if format := shape.integers:
        groups, row_groups = ceil_div(format.stored_inputs(shape.inputs), format.group_inputs), shape.rows
    elif rule := shape.quantisation:
        groups, row_groups = ceil_div(shape.inputs, rule.group_inputs), ceil_div(shape.rows, rule.group_rows)
    else:
        return 0, 0
    return ceil_div(groups * scale_bits(shape), 32), row_groups


def scale_bits(shape: MatrixShape) -> int:
    """Returns the size of a group's scale. An integer format's is fp16 if that holds it, and 64 bits with an offset."""
    if format := shape.integers:
        return 64 if format.has_offsets else 32 if format.super_group_inputs else 16
    return shape.quantisation.scale_bits if shape.quantisation else 0


def section_bytes(shape: MatrixShape, bits: int) -> tuple[int, int, int, int]:
    """Returns the sizes of a stack's values, scales, bases and starts. Only packed stacks have the last two.

    In place of bases, a rotated stack has its column factors.
    """
    rows, (scale_words, scale_rows) = shape.count * padded(shape.rows), scale_grid(shape)
    scales = 4 * shape.count * scale_words * scale_rows
    bases, starts = (rows, 4 * rows // TILE * stretches(shape)) if bits == 12 else (0, 0)
    if format := shape.integers:
        bits, bases = 4 if format.bits == 4 else 8, FLOAT_BYTES * shape.count * padded(shape.inputs) * format.rotated
    return rows * padded(shape.inputs) * bits // 8, padded(scales, 16), bases, padded(starts, 16)


def _stack_bytes(descriptor: MatrixFormat, shape: MatrixShape) -> int:
    return sum(section_bytes(shape, descriptor.bits))


def _packed_bytes(descriptor: MatrixFormat, shape: MatrixShape) -> int:
    escapes = ceil_div(shape.rows, TILE) + int(shape.rows * shape.inputs * ESCAPED_SHARE)
    return _stack_bytes(descriptor, shape) + 4 * shape.count * escapes


# Inputs are staged in 16 bits.
FORMATS = {
    "bfloat16": MatrixFormat(0, 16, (TILE, TILE), 2, _stack_bytes),
    "float16": MatrixFormat(1, 16, (TILE, TILE), 2, _stack_bytes),
    "float32": MatrixFormat(2, 32, (TILE, TILE), 2, _stack_bytes),
    "packed": MatrixFormat(3, 12, (TILE, TILE), 2, _packed_bytes),
    "int4": MatrixFormat(4, 4, (TILE, TILE), 2, _stack_bytes),
    "fp8": MatrixFormat(5, 8, (TILE, TILE), 2, _stack_bytes),
    "integers": MatrixFormat(6, 8, (TILE, TILE), 2, _stack_bytes),
    "mxfp4": MatrixFormat(7, 4, (TILE, TILE), 2, _stack_bytes),
}


def kv_page_bytes(shape: KvShape) -> int:
    return shape.layers * shape.heads * BLOCK_TOKENS * shape.token_bytes(2)


def copier_bytes() -> int:
    return 2 * STAGING_BYTES


def row_bytes(width: int) -> int:
    return width * FLOAT_BYTES


def unpacked_rows(shape: MatrixShape, rows: int) -> int:
    """Returns the most of a matrix's rows that a matmul of this many rows unpacks at a time. It may be none."""
    if rows <= UNPACK_ROWS or shape.count > 1:
        return 0
    fitting = max(_STRIP_BYTES, rows * _UNPACKED_BYTES_A_ROW) // (2 * padded(shape.inputs))
    return min(padded(shape.rows), max(fitting - fitting % STRIP_UNIT, STRIP_UNIT))


def result_values(choices: int, outputs: int, exchanged: bool) -> int:
    """Returns how many of the experts' fp32 results are held at a time. Ranks exchange theirs whole."""
    most = max(_STRIP_BYTES // FLOAT_BYTES, choices * _LEAST_RESULT_COLUMNS)
    return choices * outputs if exchanged else min(choices * outputs, most)


def span_capacity(rows: int, blocks: int, heads: int, value_dim: int) -> int:
    """Returns how many spans a step can attend to side by side. Further rows go through theirs one by one."""
    wanted = rows * ceil_div(blocks * BLOCK_TOKENS, SPAN_TOKENS)
    return min(wanted, _MAX_SPANS, _SPANS_BYTES // (4 * heads * (value_dim + 2)))


def reduction_bytes(ranks: int, max_rows: int, width: int) -> int:
    """Counts the buffer for the exchanges within an MoE: one half to send from, and one to receive into."""
    values = round_values(min(_ROUND_VALUES, _ROUND_VALUES_PER_ROW * max_rows), ranks, max_rows, width)
    return 2 * FLOAT_BYTES * values if ranks > 1 else 0


def scratch_bytes(work: Workload, tokens: int, sequences: int, context_tokens: int, bf16_inputs: bool = False) -> int:
    """Counts the one buffer that operations take turns in, at the largest need, and the batch's copy."""
    blocks = blocks_for(context_tokens)
    shared_bytes = max(_operation_bytes(op, tokens, sequences, blocks) for op in work.operations)
    uploaded_tables_bytes = 4 * len(work.group_layers) * sequences * blocks
    return shared_bytes + uploaded_tables_bytes + _SMALL_BUFFERS_BYTES


def encoder_bytes(matmuls: Sequence[tuple[int, MatrixShape]], has_wide_floats: bool) -> int:
    """Returns the most that the back end holds for an encoder. Its matmuls come in order, each with its rows.

    Layers of one size share their inputs and outputs, and a stage takes new scratch memory only if it needs more.
    """
    inputs = sum(rows * width for rows, width in {(rows, shape.inputs) for rows, shape in matmuls})
    outputs = sum(rows * width for rows, width in {(rows, shape.outputs) for rows, shape in matmuls})
    scratch = set(accumulate((_operation_bytes(MatmulOp(shape), rows, rows, 0) for rows, shape in matmuls), max))
    work_lists = 4 * sum(rows for rows, _ in matmuls)  # a layer has four matmuls, and four words a row for attention
    return (1 + has_wide_floats) * FLOAT_BYTES * (inputs + outputs) + sum(scratch) + work_lists + _SMALL_BUFFERS_BYTES


def _operation_bytes(op: Operation, tokens: int, sequences: int, blocks: int) -> int:
    match op:
        case AttentionOp():
            return 4 * span_capacity(tokens, blocks, op.heads, op.value_dim) * op.heads * (op.value_dim + 2)
        case ExchangeOp():
            return min(EXCHANGE_BYTES, FLOAT_BYTES * op.values * (sequences if op.outputs_only else tokens))
        case DeltaNetOp():
            return 4 * tokens * op.key_heads * 2 * op.key_dim  # the normalised queries and keys
        case MatmulOp(shape):
            rows = sequences if op.outputs_only else tokens
            staged = rows * shape.count * (2 * padded(shape.inputs) + _UNIT_BYTES)
            return 4 * PARTIAL_VALUES + staged + 2 * unpacked_rows(shape, rows) * padded(shape.inputs)
        case ExpertsOp():
            choices = tokens * op.top_k
            staged = 2 * (choices if op.weighs_input or op.rotated else tokens) * padded(op.hidden)
            results = FLOAT_BYTES * result_values(choices, op.outputs, op.held > 0)
            return 4 * PARTIAL_VALUES + staged + results + choices * (2 * padded(op.width) + 8 + 2 * _UNIT_BYTES)
