"""Unpacks the blocks of GGUF's quantised types into codes and scales. Nothing is rounded."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splitfire.kernels.integer_matrix import IntegerMatrix
from splitfire.kernels.integers import GGUF_FORMATS, IntegerFormat
from splitfire.kernels.matrices import MOST_MXFP4_EXPONENT, Quantised
from splitfire.kernels.shapes import MXFP4
from splitfire.loading.tensor_file import Bytes

Blocks = NDArray[np.void]  # one axis, of a type's record
Arrays = dict[str, NDArray[Any]]  # the fields of an IntegerMatrix, each with the block as its first axis


def unpack(type_name: str, rows: Bytes) -> IntegerMatrix:
    """Returns the matrix that [rows, bytes of whole blocks] holds."""
    record, unpacker = _LAYOUTS[type_name]
    blocks = np.ascontiguousarray(rows).reshape(-1).view(record)
    arrays = {"scales": blocks["scale"]} | unpacker(blocks)
    fields: dict[str, Any] = {name: np.ascontiguousarray(each).reshape(len(rows), -1) for name, each in arrays.items()}
    return IntegerMatrix(GGUF_FORMATS[type_name], **fields)


def unpack_mxfp4(rows: Bytes) -> Quantised:
    """Returns the matrix that [rows, bytes of whole MXFP4 blocks] holds."""
    blocks = np.ascontiguousarray(rows).reshape(-1).view(_MXFP4)
    codes, exponents = _fields(blocks["codes"], 4, 16), blocks["exponent"]
    return Quantised.from_mxfp4(codes.reshape(len(rows), -1), exponents.reshape(len(rows), -1))


def dequantised(type_name: str, rows: Bytes) -> NDArray[np.float32]:
    """Returns the values that [rows, bytes of whole blocks] stands for."""
    if type_name != "MXFP4":
        return unpack(type_name, rows).dequantised()
    matrix = unpack_mxfp4(rows)
    return np.asarray(matrix.values.astype(np.float32) * matrix.scales.repeat(MXFP4.group_inputs, 1), np.float32)


def reordered(matrix: IntegerMatrix, format: IntegerFormat, order: NDArray[np.intp]) -> IntegerMatrix:
    """Returns the matrix with the blocks of each row in this order. `format` is its own, or has shorter blocks."""
    rows, fields = len(matrix.codes), {}
    for name, values in vars(matrix).items():
        if isinstance(values, np.ndarray):
            repeats = matrix.format.scale_inputs // format.scale_inputs if name in ("scales", "offsets") else 1
            fields[name] = values.repeat(repeats, 1).reshape(rows, len(order), -1).take(order, 1).reshape(rows, -1)
    return IntegerMatrix(format, **fields)


def scales_are_finite(type_name: str, data: Bytes) -> bool:
    """Returns whether no scale or offset of these whole blocks is a NaN, or makes a weight infinite."""
    if type_name == "MXFP4":
        return bool(data.view(_MXFP4)["exponent"].max(initial=0) <= MOST_MXFP4_EXPONENT)
    blocks = data.view(_LAYOUTS[type_name][0])
    halves = (blocks[name].view(np.uint16) for name in ("scale", "offset") if name in (blocks.dtype.names or ()))
    return all((each & 0x7FFF).max(initial=0) < 0x7C00 for each in halves)


def _fields(packed: Bytes, bits: int, run: int) -> Bytes:
    """Returns [block, field]. Each `run` bytes hold `run` fields in their lowest bits, and the next ones above."""
    runs = np.ascontiguousarray(packed).reshape(-1, run)
    words = runs.view(np.uint64) if run % 8 == 0 else runs  # shifts eight fields at a time
    mask = np.full(words.itemsize, (1 << bits) - 1, np.uint8).view(words.dtype)[0]
    fields = np.empty((len(words), 8 // bits, words.shape[1]), words.dtype)
    for place in range(8 // bits):
        fields[:, place] = words >> words.dtype.type(place * bits) & mask
    return fields.view(np.uint8).reshape(len(packed), -1)


def _with_high_bits(low: Bytes, high: Bytes) -> Bytes:
    high *= np.uint8(16)
    high |= low
    return high


def _q8(blocks: Blocks) -> Arrays:
    return {"codes": blocks["codes"] ^ np.uint8(128)}


def _q4_or_q5(blocks: Blocks) -> Arrays:
    names, codes = blocks.dtype.names or (), _fields(blocks["codes"], 4, 16)
    if "high" in names:
        codes = _with_high_bits(codes, np.unpackbits(blocks["high"].ravel(), bitorder="little").reshape(codes.shape))
    return {"codes": codes} | ({"offsets": blocks["offset"]} if "offset" in names else {})


def _q4_k_or_q5_k(blocks: Blocks) -> Arrays:
    codes = _fields(blocks["codes"], 4, 32)
    if "high" in (blocks.dtype.names or ()):
        codes = _with_high_bits(codes, _fields(blocks["high"], 1, 32))
    # Each of 8 groups has two multipliers of 6 bits. The first four groups' fill the low bits of 8 bytes. The others'
    # have their top two bits above those, and their low four in the last 4 bytes.
    early = blocks["multipliers"][:, :8]
    late = _with_high_bits(_fields(blocks["multipliers"][:, 8:], 4, 4), early >> 6)
    both = np.concatenate([each.reshape(-1, 2, 4) for each in (early & 63, late)], 2).view(np.int8)
    return {"codes": codes, "offsets": -blocks["offset"], "multipliers": both[:, 0], "offset_multipliers": both[:, 1]}


def _q6_k(blocks: Blocks) -> Arrays:
    codes = _with_high_bits(_fields(blocks["codes"], 4, 64), _fields(blocks["high"], 2, 32))
    return {"codes": codes, "multipliers": blocks["multipliers"].view(np.int8)}


def _iq4_xs(blocks: Blocks) -> Arrays:
    biased = _with_high_bits(_fields(blocks["multipliers"], 4, 1), _fields(blocks["high"], 2, 1))
    return {"codes": _fields(blocks["codes"], 4, 16), "multipliers": biased.view(np.int8) - np.int8(32)}


def _record(**sizes: int) -> np.dtype[np.void]:
    """Returns a block's type from its fields' sizes in bytes. The scale and the offset are fp16."""
    return np.dtype([(name, "<f2" if name in ("scale", "offset") else f"({size},)u1") for name, size in sizes.items()])


_MXFP4 = _record(exponent=1, codes=16)
_LAYOUTS: dict[str, tuple[np.dtype[np.void], Callable[[Blocks], Arrays]]] = {
    "Q8_0": (_record(scale=2, codes=32), _q8),
    "Q4_0": (_record(scale=2, codes=16), _q4_or_q5),
    "Q4_1": (_record(scale=2, offset=2, codes=16), _q4_or_q5),
    "Q5_0": (_record(scale=2, high=4, codes=16), _q4_or_q5),
    "Q5_1": (_record(scale=2, offset=2, high=4, codes=16), _q4_or_q5),
    "IQ4_NL": (_record(scale=2, codes=16), _q4_or_q5),
    "IQ4_XS": (_record(scale=2, high=2, multipliers=4, codes=128), _iq4_xs),
    "Q4_K": (_record(scale=2, offset=2, multipliers=12, codes=128), _q4_k_or_q5_k),
    "Q5_K": (_record(scale=2, offset=2, multipliers=12, high=32, codes=128), _q4_k_or_q5_k),
    "Q6_K": (_record(codes=128, high=64, multipliers=16, scale=2), _q6_k),
}
