"""Turns arrays into the structs that the native library takes. It keeps only their addresses."""

from typing import Any

from numpy.typing import NDArray

from splitfire.config import KvCacheDtype
from splitfire.kernels.batch import Rows
from splitfire.kernels.cache import KvCache
from splitfire.kernels.cpu import abi
from splitfire.kernels.shapes import Activation

_KV_TYPES = {KvCacheDtype.AUTO: 0, KvCacheDtype.INT8: 1, KvCacheDtype.FP8: 2}  # `KvType` in src/types.h


def address(array: NDArray[Any] | None) -> int | None:
    return None if array is None else array.ctypes.data


def rows_of(rows: Rows) -> abi.Rows:
    data, row_set = rows.data, rows.row_set
    batch = map(address, (row_set.count, row_set.positions, row_set.sequences, row_set.page_tables))
    strides = (stride // data.itemsize for stride in data.strides[:2])
    return abi.Rows(address(data), *strides, *data.shape[1:], *batch, row_set.page_tables.shape[1])


def activation_of(activation: Activation) -> abi.Activation:
    return abi.Activation(activation.code, activation.alpha, activation.limit)


def cache_of(cache: KvCache) -> abi.Cache:
    shape = cache.shape
    widths = (shape.key_dim, shape.value_dim, shape.values_in_keys)
    return abi.Cache(address(cache.data), shape.layers, shape.heads, *widths, _KV_TYPES[shape.dtype])
