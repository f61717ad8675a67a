"""Who gets a link to rank 0, and what happens when one goes quiet."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from splitfire.distributed.gloo import Rendezvous
from splitfire.distributed.placement import Placement
from splitfire.distributed.rendezvous import find_rank_zero, gather_ranks
from splitfire.errors import ConfigError
from splitfire.v1.ranks_pb2 import RankReport

WORKER_RANK = """
import socket, sys, time
from splitfire.distributed import process_group
from splitfire.distributed.link import Link
process_group.HEARTBEAT_TIMEOUT_S = process_group.LOADING_HEARTBEAT_TIMEOUT_S = 0.5
link = Link(socket.socket(fileno=int(sys.argv[1])))
process_group.ProcessGroup(1, {0: process_group.Member(link, link)})
time.sleep(30)
"""


def test_only_a_rank_with_the_cluster_token_gets_a_link():
    store = Rendezvous.serve_on_loopback()
    ours, (first, second) = Rendezvous.on_loopback(store.port), (Placement(rank, 2, "", True) for rank in (0, 1))
    with ThreadPoolExecutor() as threads:
        gathered = threads.submit(gather_ranks, first, store, "sesame")
        try:
            for token in (None, "barley"):
                with pytest.raises(ConfigError, match="ranks 0 and 1 differ in their cluster token"):
                    find_rank_zero(second, ours, token)
        finally:
            rank_zero = None if gathered.done() else find_rank_zero(second, ours, "sesame")
        member = gathered.result()[1]
    member.steps.send(RankReport(pages=[7]))
    assert rank_zero.steps.receive(RankReport).pages == [7]
    for link in (member.steps, member.notes, rank_zero.steps, rank_zero.notes):
        link.socket.close()


def test_a_rank_that_is_cut_off_in_the_middle_of_a_message_ends():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.sendall((9000).to_bytes(4, "little") + bytes(1400))
        command = [sys.executable, "-P", "-c", WORKER_RANK, str(theirs.fileno())]
        result = subprocess.run(command, pass_fds=[theirs.fileno()], capture_output=True, text=True)
    assert result.returncode == 1 and "Traceback" not in result.stderr
