"""Sums over ranks, which are threads here: the native library releases the GIL."""

import mmap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from splitfire.kernels.reference.backend import ReferenceKernels
from support.native import native, rows_of

WIDTH = 1000


class Team:
    def __init__(self, size, shares):
        self.size, self.memory = size, mmap.mmap(-1, 32 << 20) if shares else None
        self.barrier, self.posted = threading.Barrier(size, timeout=60), [None] * size


class ThreadPeers:
    def __init__(self, team, rank):
        self.team, self.rank, self.size = team, rank, team.size

    def shared_memory(self, size_bytes):
        return self.team.memory and memoryview(self.team.memory)[:size_bytes]

    def all_gather(self, own, everyone):
        self.team.posted[self.rank] = own
        self.team.barrier.wait()
        for rank, theirs in enumerate(self.team.posted):
            everyone[rank] = theirs
        self.team.barrier.wait()


@pytest.mark.parametrize("size", [2, 3, 6])
@pytest.mark.parametrize("path", ["shm", "gloo", "reference"])
def test_every_rank_gets_the_sum_in_rank_order_for_any_row_count(size, path):
    team, counts = Team(size, path == "shm"), [1, 0, 600, 3, 1, 263, 1]
    values = np.random.default_rng(0).normal(size=(size, max(counts), WIDTH)).astype(np.float32)
    once = sum(values[1:], values[0])
    twice = sum([once] * (size - 1), once)

    def run(rank):
        kernels = ReferenceKernels(1) if path == "reference" else native(threads=1 + rank % 2)
        kernels.join(ThreadPeers(team, rank), max(counts), WIDTH)
        x, results = rows_of(kernels, values[rank]), []
        step = kernels.capture(lambda: [kernels.all_reduce(x) for _ in range(2)])
        for count in counts:
            x.data[:, 0], x.row_set.count[0] = kernels.constant(values[rank]), count
            step()
            results.append(np.asarray(x.data[:, 0]).copy())
        return kernels, results

    with ThreadPoolExecutor(size) as pool:
        for rank, (kernels, results) in enumerate(pool.map(run, range(size))):
            assert kernels.reductions == ("shm" if path == "shm" else "gloo")
            assert kernels.reduction_bytes > 4 * WIDTH
            for count, result in zip(counts, results, strict=True):
                assert np.array_equal(result, np.concatenate((twice[:count], values[rank, count:])))


def test_a_rank_alone_changes_nothing():
    kernels = native()
    kernels.join(ThreadPeers(Team(1, True), 0), 1, 4)
    x = rows_of(kernels, np.ones((1, 4)))
    kernels.all_reduce(x)
    assert (kernels.reductions, kernels.reduction_bytes, x.data.sum()) == ("", 0, 4)


def test_a_lost_peer_ends_the_replay_with_its_error():
    team, kernels = Team(2, False), native()
    kernels.join(ThreadPeers(team, 0), 1, 4)
    x = rows_of(kernels, np.ones((1, 4)))
    step = kernels.capture(lambda: (kernels.add(x, x), kernels.all_reduce(x), kernels.add(x, x)))
    team.barrier.abort()
    with pytest.raises(threading.BrokenBarrierError):
        step()
    assert (x.data == 2).all()


def test_waiting_for_a_peer_is_no_progress_and_lends_the_cores(tmp_path):
    team, board = Team(2, True), tmp_path / "board"
    board.write_bytes(bytes(4096))
    with board.open("r+b") as file:
        early, late = native(board_fd=file.fileno()), native()
    for rank, kernels in enumerate((early, late)):
        kernels.join(ThreadPeers(team, rank), 64, 4)
    x, y = (rows_of(kernels, np.ones((64, 4))) for kernels in (early, late))

    def claimed():
        return any(board.read_bytes())

    early.add(x, x)
    assert claimed()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(early.all_reduce, x)
        try:
            for _ in range(6000):
                if not claimed():
                    break
                threading.Event().wait(0.01)
            assert not claimed()
            before = early.progress()
            with pytest.raises(TimeoutError):
                waiting.result(0.05)
            assert early.progress() == before > 0
        finally:
            late.all_reduce(y)
    assert early.progress() > before
    assert (x.data == 3).all()
