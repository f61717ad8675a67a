"""A rank that rank 0 started, as `python -m splitfire.distributed.child ROLE RANK`.

Its settings come on standard input, since the config holds secrets.
"""

import json
import socket
import sys

from splitfire.config import WorkerConfig, config_from_json
from splitfire.distributed.link import Link
from splitfire.distributed.process_group import Member
from splitfire.distributed.worker_rank import run_worker_rank
from splitfire.engine.policy import Policy
from splitfire.host import exit_with_parent


def _main(rank: int) -> None:
    if not (encoded := sys.stdin.buffer.read()):
        sys.exit(1)  # rank 0 has died
    setup = json.loads(encoded)
    exit_with_parent(setup["parent"])
    steps, notes = (Link(socket.socket(fileno=fd)) for fd in setup["links"])
    run_worker_rank(
        config_from_json(WorkerConfig, setup["config"]), Policy(**setup["policy"]), rank, Member(steps, notes)
    )


if __name__ == "__main__":
    _main(int(sys.argv[2]))
