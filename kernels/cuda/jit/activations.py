# mypy: ignore-errors
"""Applies a gate, as `Activation` in kernels/shapes.py describes it."""

import triton
import triton.language as tl

from splitfire.kernels import shapes

SILU, GELU_TANH = tl.constexpr(shapes.SILU.code), tl.constexpr(shapes.GELU_TANH.code)
SIGMOID = tl.constexpr(shapes.SIGMOID.code)


@triton.jit
def activate(gates, values, KIND: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr):
    if KIND == SILU:
        return gates / (1 + tl.exp(-gates)) * values
    elif KIND == SIGMOID:
        return values * tl.sigmoid(gates)
    elif KIND == GELU_TANH:  # 1 + tanh(y) is 2 * sigmoid(2 * y)
        return gates * tl.sigmoid(1.5957691216057308 * gates * (1 + 0.044715 * gates * gates)) * values
    else:  # unlike tl.minimum, these keep a NaN
        gates = tl.where(gates > LIMIT, LIMIT, gates)
        values = tl.where(values > LIMIT, LIMIT, tl.where(values < -LIMIT, -LIMIT, values))
        return gates * tl.sigmoid(gates * ALPHA) * (values + 1)
