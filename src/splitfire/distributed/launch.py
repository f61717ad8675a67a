"""Starts the worker ranks as child processes of the driver rank."""

import dataclasses
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress

from splitfire.config import WorkerConfig
from splitfire.distributed.link import Link
from splitfire.distributed.process_group import Member
from splitfire.engine.policy import Policy
from splitfire.errors import ConfigError


def start_ranks(config: WorkerConfig, policy: Policy) -> dict[int, Member]:
    started: Future[dict[int, Member]] = Future()

    def parent() -> None:
        # Children inherit the mask. Ctrl-C goes to the whole process group, and is rank 0's to act on.
        signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
        try:
            started.set_result({rank: _start(config, policy, rank) for rank in range(1, config.layout.ranks)})
        except OSError as error:
            started.set_exception(ConfigError(f"cannot start {config.layout.ranks} ranks: {error.strerror}"))
        else:
            threading.Event().wait()  # the children die with the thread that started them

    threading.Thread(target=parent, name="rank-parent", daemon=True).start()
    return started.result()


def _start(config: WorkerConfig, policy: Policy, rank: int) -> Member:
    (steps, their_steps), (notes, their_notes) = socket.socketpair(), socket.socketpair()
    with their_steps, their_notes:
        fds = (their_steps.fileno(), their_notes.fileno())
        command = [sys.executable, "-P", "-m", "splitfire.distributed.child", policy.role, str(rank)]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=fds)
    setup = {
        "config": dataclasses.asdict(dataclasses.replace(config, core_board_fd=None, gpu=config.gpu + rank)),
        "policy": dataclasses.asdict(policy),
        "links": fds,
        "parent": os.getpid(),
    }
    assert process.stdin is not None
    with suppress(BrokenPipeError), process.stdin:  # the process group reports a rank that is already dead
        process.stdin.write(json.dumps(setup).encode())
    return Member(Link(steps), Link(notes), process)
