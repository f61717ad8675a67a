"""A worker under the decode policy."""

from splitfire.config import WorkerConfig
from splitfire.engine.policy import DECODE
from splitfire.worker.service import run_worker


def run(config: WorkerConfig) -> None:
    run_worker(config, DECODE)
