"""A rank that rank 0 started, as `python -m splitfire.worker.ranks.child ROLE RANK`.

Its orders come on standard input, since the config holds secrets.
"""

import json
import socket
import sys

from splitfire.config import WorkerConfig
from splitfire.host import exit_with_parent
from splitfire.rpc.configs import config_from_json
from splitfire.scheduling.policy import Policy
from splitfire.worker.ranks.follower import follow
from splitfire.worker.ranks.link import Link
from splitfire.worker.ranks.team import Member


def _main(rank: int) -> None:
    if not (encoded := sys.stdin.buffer.read()):
        sys.exit(1)  # rank 0 has died
    orders = json.loads(encoded)
    exit_with_parent(orders["parent"])
    steps, notes = (Link(socket.socket(fileno=fd)) for fd in orders["links"])
    follow(config_from_json(WorkerConfig, orders["config"]), Policy(**orders["policy"]), rank, Member(steps, notes))


if __name__ == "__main__":
    _main(int(sys.argv[2]))
