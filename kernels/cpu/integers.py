"""The native library's integer kernels: which dot product they use, and how a matrix reaches them."""

import ctypes
from collections.abc import Callable
from ctypes import c_char_p, c_double, c_int32, c_int64, c_uint8, c_void_p
from functools import cache

import numpy as np

from splitfire.kernels.cpu import abi
from splitfire.kernels.integer_matrix import IntegerMatrix
from splitfire.kernels.integers import IntegerFormat
from splitfire.kernels.shapes import MatrixShape

DOT_PRODUCTS = ("amx", "avx512vnni", "avxvnni", "avx2", "neondot", "portable")  # best first
_BEST_DOT = {"avx512bf16": "avx512vnni", "avx512": "avx512vnni", "avx2": "avxvnni", "neon": "neondot"}
_ARRAYS = ("codes", "scales", "offsets", "multipliers", "offset_multipliers", "columns")


class Coding(ctypes.Structure):
    """Mirrors the struct in src/integer/layout.h."""

    _fields_ = (("numbers", c_int32 * 6), ("levels", c_uint8 * 16))

    @classmethod
    def of(cls, format: IntegerFormat) -> "Coding":
        sizes = (format.bits, format.group_inputs, format.scale_inputs)
        return cls((*sizes, format.zero, format.has_offsets, format.rotated), format.levels or tuple(range(16)))


@cache
def library() -> ctypes.CDLL:
    """Returns the native library, with the functions of src/integers.cpp declared."""
    loaded = abi.library()
    abi.declare(loaded, "supports_dot", c_int32, c_char_p)
    abi.declare(loaded, "use_dot", None, c_void_p, c_char_p)
    abi.declare(loaded, "encode_integers", c_int64, *[c_int32] * 3, *[c_void_p] * 3)
    abi.declare(loaded, "quantise", None, c_char_p, c_void_p, c_void_p, c_int32, c_int32, *[c_void_p] * 3)
    abi.declare(loaded, "add_column_shares", c_double, c_void_p, c_int32, c_int32, c_void_p)
    return loaded


def supported_dots(isa: str = "amx") -> list[str]:
    """Lists this CPU's dot-product instructions, best first, up to the best that goes with an instruction set."""
    allowed = DOT_PRODUCTS[DOT_PRODUCTS.index(_BEST_DOT.get(isa, isa)) :]
    return [name for name in allowed if library().sf_supports_dot(name.encode())]


def integer_encoder(matrix: IntegerMatrix, shape: MatrixShape) -> Callable[[int | None], int]:
    """Returns a function that lays the matrix out at an address, or with None only measures it."""
    arrays = [None if (each := getattr(matrix, name)) is None else np.ascontiguousarray(each) for name in _ARRAYS]

    def encode(out: int | None) -> int:
        pointers = (c_void_p * len(arrays))(*(None if each is None else each.ctypes.data for each in arrays))
        coding = ctypes.byref(Coding.of(matrix.format))
        return int(library().sf_encode_integers(shape.outputs, shape.inputs, shape.gated, coding, pointers, out))

    return encode
