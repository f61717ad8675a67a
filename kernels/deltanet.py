"""The arguments of the Gated DeltaNet operation, and the layout of its recurrent state.

For each token and value head, with S a [key_dim, value_dim] matrix in fp32:

    q, k, v = silu(causal_convolution(q, k, v))
    q, k    = l2_norm(q) / sqrt(key_dim), l2_norm(k)
    S      *= exp(-exp(A_log) * softplus(a + dt_bias))
    S      += outer(k, sigmoid(b) * (v - k @ S))
    out     = rms_norm(q @ S) * norm_weight * silu(z)

Prefill and decode both run this token by token, so no bit depends on how a sequence is cut into steps.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `plan` sizes the state without numpy
    from splitfire.kernels.batch import DeviceArray, Integers, Rows
    from splitfire.kernels.cache import StateCache

STRIP = 32  # columns of S. Each column is a recurrence of its own, and a strip of them fits an L1 cache
L2_NORM_EPS = 1e-6


@dataclass(frozen=True)
class DeltaNetHead:
    """The sizes of one key head and the value heads that share it.

    Its state is the convolution's last inputs, [conv_taps - 1, channel] from the oldest on, and then the matrices,
    [value head, strip, key_dim, STRIP], with zeros in any columns past `value_dim`. That is a stored format, the same
    on every back end.
    """

    key_dim: int
    value_dim: int
    value_heads: int
    conv_taps: int

    @property
    def values_dim(self) -> int:
        """The width of its value heads together."""
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """The convolution's channels: the query's, the key's, then each value's."""
        return 2 * self.key_dim + self.values_dim

    @property
    def strips(self) -> int:
        return -(-self.value_dim // STRIP)

    @property
    def history_values(self) -> int:
        return (self.conv_taps - 1) * self.channels

    @property
    def state_values(self) -> int:
        return self.history_values + self.value_heads * self.strips * self.key_dim * STRIP


@dataclass(frozen=True)
class DeltaNetCall:
    """One layer's operands. The heads of all `Rows` are key heads, each with its value heads side by side."""

    head: DeltaNetHead
    cache: StateCache
    layer: int  # within the cache's pages
    state_pages: Integers  # `Batch.state_pages`
    q: Rows  # key_dim wide
    k: Rows
    v: Rows  # values_dim wide
    z: Rows
    b: Rows  # value_heads wide
    a: Rows
    conv_weight: DeviceArray  # flat [conv_taps, channel]: all heads' query channels, then their keys', then values'
    a_log: DeviceArray  # [key head * value_heads]
    dt_bias: DeviceArray
    norm_weight: DeviceArray  # [value_dim]
    norm_eps: float
    out: Rows  # as wide as `v`
