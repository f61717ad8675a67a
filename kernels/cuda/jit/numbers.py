# mypy: ignore-errors
"""bf16 arithmetic. Triton's interpreter gets it wrong, so here and in pairs.py it runs other code."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def narrow(values):
    """Rounds fp32 to bf16, to nearest even."""
    if INTERPRETED:
        bits = values.to(tl.int32, bitcast=True)
        bits = tl.where(values != values, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        return bits.to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        return values.to(tl.bfloat16)


@triton.jit
def widen(values):
    """Returns floats of any width as fp32."""
    if values.dtype == tl.bfloat16:
        return (values.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        return values.to(tl.float32)


@triton.jit
def opaque(values):
    """Returns the same bf16 values, but hides their origin: on sm_80 the compiler reorders unpacked factors' sums."""
    if INTERPRETED:
        return values
    else:
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], tl.bfloat16, is_pure=False, pack=2)


@triton.jit
def awaited(total):
    """Returns the same fp32 sums, once the `dot` that makes them has ended. It is for loops on sm_90.

    There a `dot` runs in the background, and may read its left factor from registers. Triton 3.6 and 3.7 let it run on
    into the loop's next turn, which overwrites those registers (github.com/triton-lang/triton/issues/9433).
    Using its result makes the compiler wait.
    """
    if INTERPRETED:
        return total
    else:
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [total], tl.float32, is_pure=False, pack=1)


@triton.jit
def dot(a, b, total):
    """Returns `total + a @ b`, for factors that are both bf16 or both fp16."""
    if INTERPRETED:  # in fp64, where the order in which numpy adds does not show
        exact = tl.dot(widen(a).to(tl.float64), widen(b).to(tl.float64), out_dtype=tl.float64)
        return (exact + total.to(tl.float64)).to(tl.float32)
    else:
        return tl.dot(a, b, total)


@triton.jit
def dot_in_parts(a, b, total, PARTS: tl.constexpr):
    """Returns what a `dot` for each of PARTS runs of the inputs would. Tensor cores add in that order anyway."""
    if INTERPRETED and PARTS > 1:
        left = tl.permute(tl.reshape(widen(a).to(tl.float64), (a.shape[0], PARTS, a.shape[1] // PARTS)), (1, 0, 2))
        right = tl.reshape(widen(b).to(tl.float64), (PARTS, b.shape[0] // PARTS, b.shape[1]))
        exact = tl.dot(left, right, out_dtype=tl.float64)
        for part in tl.static_range(PARTS):
            own = tl.gather(exact, tl.full((1, a.shape[0], b.shape[1]), part, tl.int32), 0)
            total = (tl.reshape(own, total.shape) + total.to(tl.float64)).to(tl.float32)
        return total
    else:
        return dot(a, b, total)
