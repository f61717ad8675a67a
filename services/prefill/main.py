"""A worker under the prefill policy."""

from splitfire.config import WorkerConfig
from splitfire.engine.policy import PREFILL
from splitfire.worker.service import run_worker


def run(config: WorkerConfig) -> None:
    run_worker(config, PREFILL)
