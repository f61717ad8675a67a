"""The arguments of the Gated DeltaNet operation."""

from dataclasses import dataclass

from splitfire.kernels.cache import StateCache


@dataclass(frozen=True)
class DeltaNetCall:
    cache: StateCache
