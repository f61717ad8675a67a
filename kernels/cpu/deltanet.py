"""The Gated DeltaNet operation."""

from splitfire.kernels.deltanet import DeltaNetCall


def gated_deltanet(engine: int, call: DeltaNetCall) -> None:
    raise NotImplementedError
