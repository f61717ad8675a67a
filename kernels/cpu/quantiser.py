"""Rounds float weights to a rotated integer format, from the weights alone. Every machine gets the same bytes."""

import ctypes
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splitfire.kernels.cpu.integers import Coding, library, supported_dots
from splitfire.kernels.integer_matrix import Floats, IntegerMatrix
from splitfire.kernels.integers import IntegerFormat

_CHUNK_VALUES = 1 << 18  # that are widened to fp32 at once, and stay in the cache
_MAX_FACTOR = 16  # bounds how much finer a column's steps may be


def column_factors(weights: NDArray[Any], gains: Floats | None = None) -> Floats:
    """Returns the factors by which to divide the columns of [rows, inputs] weights.

    A column gets finer steps if its weights are small, or its gain in the norm that makes the inputs is high, since it
    then usually meets large inputs. None gets coarser steps for the opposite: that is how the columns of an attention
    sink look, and their errors reach every token.
    The factors also bring the weights to a size of about 1, where fp16 scales have all of their precision.
    """
    shares, add_shares = np.zeros(weights.shape[1]), library().sf_add_column_shares
    power = math.fsum(add_shares(each.ctypes.data, *each.shape, shares.ctypes.data) for _, each in _chunks(weights))
    factors = np.sqrt(np.clip(_relative(shares), _MAX_FACTOR**-2, 1))
    if gains is not None:
        factors /= np.sqrt(np.clip(_relative(np.abs(gains).astype(np.float64)), 1, _MAX_FACTOR))
    return np.asarray(factors * max(math.sqrt(power / weights.size), 2.0**-60), np.float32)


def quantise(weights: NDArray[Any], format: IntegerFormat, columns: Floats, dot: str | None = None) -> IntegerMatrix:
    """Rounds [rows, inputs] weights. Each row's result depends only on that row and on the column factors."""
    (rows, inputs), coding, name = weights.shape, ctypes.byref(Coding.of(format)), dot or supported_dots()[0]
    if not format.rotated or columns.shape != (inputs,) or columns.dtype != np.float32:
        raise ValueError(f"{columns.shape} column factors cannot round {weights.shape} weights to {format.name}")
    stored, columns = format.stored_inputs(inputs), np.ascontiguousarray(columns)
    codes, scales = np.empty((rows, stored), np.uint8), np.empty((rows, -(-stored // format.group_inputs)), np.float32)
    for first, chunk in _chunks(weights):
        results = (codes[first:].ctypes.data, scales[first:].ctypes.data)
        library().sf_quantise(name.encode(), coding, chunk.ctypes.data, *chunk.shape, columns.ctypes.data, *results)
    return IntegerMatrix(format, codes, scales.astype(np.float16), columns=columns)


def _chunks(weights: NDArray[Any]) -> Iterator[tuple[int, Floats]]:
    step = 16 * max(_CHUNK_VALUES // weights.shape[1] // 16, 1)
    for first in range(0, len(weights), step):
        yield first, np.ascontiguousarray(weights[first : first + step], np.float32)


def _relative(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Returns the values over their mean."""
    mean = math.fsum(values.tolist()) / len(values)
    return values / mean if mean else np.ones_like(values)
