"""How the GPU back end cuts its work up, and the memory that follows from it. Tests hold the back end to these."""

from splitfire.kv.keys import BLOCK_TOKENS, blocks_for
from splitfire.models.shard import Shard
from splitfire.models.spec import ExpertMlp
from splitfire.models.tensors import MatrixShape, list_weights

TILE = 64  # rows and inputs of a tile of weights. A panel is a row of tiles
STRETCH_TILES = 8  # a product can start at any multiple of this many tiles into a panel
SPAN_TOKENS = 512  # attention sums each span of positions by itself, then merges the spans in order

MAX_SPLITS = 8  # of a product's inputs
BUSY_PROGRAMS = 256  # about two for each of an H100's multiprocessors
PARTIAL_VALUES = BUSY_PROGRAMS * MAX_SPLITS * TILE * TILE
UNPACK_ROWS = 512  # above this, a matrix is unpacked once rather than by each tile of rows
MAX_UNPACKED_BYTES = 512 << 20

_MAX_SPANS = 8192
_SPANS_BYTES = 128 << 20
_ROUND_VALUES = 8 << 20
_ESCAPED_SHARE = 0.00015  # of trained weights
_SMALL_BUFFERS_BYTES = 1 << 20  # lists of work, and alignment


def ceil_div(size: int, unit: int) -> int:
    return -(-size // unit)


def padded(size: int, unit: int = TILE) -> int:
    return size + -size % unit


def stretches(shape: MatrixShape) -> int:
    """In each panel."""
    return ceil_div(shape.inputs, STRETCH_TILES * TILE)


def scale_grid(shape: MatrixShape) -> tuple[int, int]:
    """A quantised matrix's groups of inputs, and of rows."""
    rule = shape.quantisation
    return (ceil_div(shape.inputs, rule.group_inputs), ceil_div(shape.rows, rule.group_rows)) if rule else (0, 0)


def section_bytes(shape: MatrixShape, bits: int) -> tuple[int, int, int, int]:
    """Of a stack's values, scales, bases and starts. Only packed stacks, of 12 bits, have the last two."""
    rows, (groups, scale_rows) = shape.count * padded(shape.rows), scale_grid(shape)
    scales = shape.count * groups * scale_rows * shape.quantisation.scale_bits // 8 if shape.quantisation else 0
    bases, starts = (rows, 4 * rows // TILE * stretches(shape)) if bits == 12 else (0, 0)
    return rows * padded(shape.inputs) * bits // 8, padded(scales, 16), bases, padded(starts, 16)


def matrix_bytes(shape: MatrixShape, dtype: str, packed: bool) -> int:
    if shape.quantisation:
        return sum(section_bytes(shape, 4 if shape.quantisation.kind == "int4" else 8))
    if not (packed and dtype == "BF16"):
        return sum(section_bytes(shape, 32 if dtype == "F32" else 16))
    escapes = ceil_div(shape.rows, TILE) + int(shape.rows * shape.inputs * _ESCAPED_SHARE)
    return sum(section_bytes(shape, 12)) + 4 * shape.count * escapes


def unpacked_bytes(shape: MatrixShape, rows: int) -> int:
    """0 if a product with this many rows unpacks only in registers."""
    size_bytes = 2 * padded(shape.rows) * padded(shape.inputs)
    return size_bytes if rows > UNPACK_ROWS and shape.count == 1 and size_bytes <= MAX_UNPACKED_BYTES else 0


def span_capacity(rows: int, blocks: int, heads: int, value_width: int) -> int:
    """How many spans a step can attend to side by side. Rows beyond that go through theirs one after another."""
    wanted = rows * ceil_div(blocks * BLOCK_TOKENS, SPAN_TOKENS)
    return min(wanted, _MAX_SPANS, _SPANS_BYTES // (4 * heads * (value_width + 2)))


def round_values(ranks: int, max_rows: int, width: int) -> int:
    """The most that a rank receives at a time while ranks add their rows up."""
    return padded(min(_ROUND_VALUES, ranks * max_rows * width), ranks * TILE)


def reduction_bytes(ranks: int, max_rows: int, width: int) -> int:
    """Over two ranks, each also holds its share of the sum."""
    return 4 * round_values(ranks, max_rows, width) * (ranks + (ranks > 2)) // ranks if ranks > 1 else 0


def scratch_bytes(shard: Shard, tokens: int, sequences: int, context_tokens: int) -> int:
    """Operations take turns in one buffer, so the neediest counts. Pages are copied through two more."""
    kv, heads, blocks = shard.kv, len(shard.heads), blocks_for(context_tokens)
    needs = [4 * span_capacity(tokens, blocks, heads, kv.value_dim) * heads * (kv.value_dim + 2)]
    for weight in list_weights(shard):
        if not (shape := weight.matrix):
            continue
        mlp = None if weight.layer is None else shard.spec.layers[weight.layer].mlp
        if isinstance(mlp, ExpertMlp) and weight.name.endswith("experts.up"):
            choices = tokens * mlp.routing.top_k
            staged = 2 * (choices if mlp.weighs_input else tokens) * padded(shape.inputs)
            need = staged + choices * (2 * padded(shape.outputs) + 4 * shape.inputs + 8)
        elif weight.name.endswith("experts.down"):
            continue
        else:
            rows = sequences if weight.layer is None else tokens
            need = 2 * rows * shape.count * padded(shape.inputs) + unpacked_bytes(shape, rows)
        needs.append(4 * PARTIAL_VALUES + need)
    page_bytes = 2 * kv.layers * kv.heads * BLOCK_TOKENS * kv.stored_dim
    uploaded_tables_bytes = 4 * len(shard.group_layers) * sequences * blocks
    return max(needs) + 2 * page_bytes + uploaded_tables_bytes + _SMALL_BUFFERS_BYTES
