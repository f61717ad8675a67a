"""The checks that a worker runs as it starts. The reference's answers are stored, so that it need not import torch.

`python -m splitfire.kernels.checks.quick` writes them again, and a test says when that is due.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np
import structlog

from splitfire.config import Device, WorkerConfig
from splitfire.errors import SplitfireError
from splitfire.kernels.checks.cases import CHECKS, Check
from splitfire.kernels.checks.rig import Floats, Rig
from splitfire.kernels.checks.verdict import judge
from splitfire.kernels.choice import open_alone
from splitfire.kernels.formats import Backend
from splitfire.kernels.interface import Kernels

if TYPE_CHECKING:
    from splitfire.kernels.cuda.backend import TritonKernels

ANSWERS = Path(__file__).with_name("answers.npz")
QUICK = [check for check in CHECKS if check.quick]


def check_at_start(
    config: WorkerConfig, serving: Kernels, has_encoder: bool = False, own_checks: Sequence[Check] = ()
) -> None:
    """Runs the quick checks on a twin of the serving back end, so that the latter keeps none of their scratch.

    The answers to a model's `own_checks` are not stored, so they take torch.
    """
    if serving.storage.backend is Backend.REFERENCE:
        return
    rig = Rig(open_alone(config))
    checks = [each for each in QUICK if each.kv_dtype in (None, config.kv_cache_dtype)]
    checks = [each for each in checks if has_encoder or not each.needs_encoder]
    with np.load(ANSWERS) as answers:
        judged = [*((each, answers[each.name]) for each in checks), *_with_answers(own_checks)]
    pending = iter(judged)
    while case := next(pending, None):
        check, truth = case
        if not (verdict := judge(check, rig, truth)).passed:
            raise SplitfireError(
                f"the kernel '{check.name}' of {serving.name} is wrong on this machine ({verdict.detail})."
                f" `splitfire doctor` checks them all, and {reference_flags(config)} serves without them, slowly"
            )
        if verdict.dropped:
            structlog.get_logger().warning(
                "dropped a candidate for a GPU kernel", check=check.name, passes=verdict.detail
            )
            cast("TritonKernels", serving).launcher.dropped |= verdict.dropped
            pending = iter(judged)  # those that have passed may now get other candidates


def reference_flags(config: WorkerConfig) -> str:
    return "--device cpu " * (config.device is Device.CUDA) + "--kernels reference"


def reference_answers() -> dict[str, Floats]:
    return {check.name: answer for check, answer in _with_answers(QUICK)}


def _with_answers(checks: Sequence[Check]) -> Iterator[tuple[Check, Floats]]:
    for check in checks:
        from splitfire.kernels.reference.backend import ReferenceKernels

        yield check, check.run(Rig(ReferenceKernels()))


if __name__ == "__main__":
    np.savez_compressed(ANSWERS, **reference_answers())  # type: ignore[arg-type]
