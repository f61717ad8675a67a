"""Binds the Gated DeltaNet operation of src/deltanet.cpp."""

import ctypes
from ctypes import c_bool, c_float, c_int32, c_int64, c_void_p

from splitfire.kernels.cpu import abi
from splitfire.kernels.cpu.views import address, rows_of
from splitfire.kernels.deltanet import DeltaNetCall


class _DeltaNet(ctypes.Structure):
    """Mirrors `DeltaNet` in src/deltanet.h."""

    _fields_ = (
        *((name, abi.Rows) for name in ("q", "k", "v", "z", "b", "a", "out")),
        *((name, c_void_p) for name in ("conv_weight", "a_log", "dt_bias", "norm_weight", "state_pages", "states")),
        ("page_stride", c_int64),
        *((name, c_int32) for name in ("key_dim", "value_dim", "value_heads", "conv_taps")),
        ("norm_eps", c_float),
    )


def gated_deltanet(engine: int, call: DeltaNetCall) -> None:
    head, states = call.head, call.cache.data[:, call.layer]
    operands = _DeltaNet(
        *map(rows_of, (call.q, call.k, call.v, call.z, call.b, call.a, call.out)),
        *map(address, (call.conv_weight, call.a_log, call.dt_bias, call.norm_weight, call.state_pages, states)),
        call.cache.data[0].size, head.key_dim, head.value_dim, head.value_heads, head.conv_taps, call.norm_eps,
    )  # fmt: skip
    abi.declare(abi.library(), "gated_deltanet", c_bool, c_void_p, _DeltaNet)(engine, operands)
