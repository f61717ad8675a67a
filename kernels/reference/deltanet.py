"""The Gated DeltaNet operation."""

from splitfire.kernels.deltanet import DeltaNetCall


def gated_deltanet(call: DeltaNetCall) -> None:
    raise NotImplementedError
