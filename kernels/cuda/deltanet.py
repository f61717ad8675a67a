"""The Gated DeltaNet operation."""

from splitfire.kernels.cuda.step import Step
from splitfire.kernels.deltanet import DeltaNetCall


def gated_deltanet(step: Step, call: DeltaNetCall) -> None:
    raise NotImplementedError
