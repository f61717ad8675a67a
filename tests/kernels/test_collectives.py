"""Collectives, and sharded experts, on each back end and transport."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from splitfire.kernels.collectives import ExpertSplit
from splitfire.kernels.matrices import Quantised
from splitfire.kernels.shapes import MatrixShape, Quantisation
from support.native import (
    BEST,
    ThreadPeers,
    interpreted,
    native,
    on_each_rank,
    on_host,
    open_back_end,
    random_matrix,
    rows_of,
)

each_path = pytest.mark.parametrize("path", ["shm", "gloo", "reference", "triton"])


def split_at(*cuts):
    return tuple(range(*pair) for pair in pairwise(cuts))


@each_path
@pytest.mark.parametrize(
    ("columns", "max_rows"),
    [(split_at(0, 32, 70), 40), (split_at(0, 0, 3, 70), 1), (split_at(0, 200, 200, 233), 1)],
    ids=["one round", "rounds of rows", "rounds of columns"],
)
def test_every_rank_gets_all_columns_of_the_live_rows(path, columns, max_rows):
    values = np.random.default_rng(0).normal(size=(len(columns), 11, columns[-1].stop)).astype(np.float32)
    whole = np.hstack([values[rank][:, part] for rank, part in enumerate(columns)])

    def check(kernels, peers):
        x, results = rows_of(kernels, values[peers.rank]), []
        step = kernels.capture(lambda: kernels.all_gather(x, columns))
        for count in (1, 0, 3 if interpreted(path) else 10, 1):
            x.data[:, 0], x.row_set.count[0] = kernels.constant(values[peers.rank]), count
            step()
            results.append((count, on_host(x.data[:, 0]).copy()))
        return kernels, results

    for rank, (kernels, results) in enumerate(on_each_rank(path, len(columns), max_rows, 40, check)):
        planned = kernels.storage.layout.reduction_bytes(len(columns), max_rows, 40)
        assert 0 < kernels.reduction_bytes <= planned if path == "shm" else kernels.reduction_bytes == planned
        for count, result in results:
            np.testing.assert_array_equal(result, np.concatenate((whole[:count], values[rank, count:])))


@each_path
def test_a_gather_without_rows_is_still_a_barrier(path):
    passed = threading.Event()

    def arrive(kernels, peers):
        x = rows_of(kernels, np.ones((1, 4)))
        x.row_set.count[0] = 0
        step = kernels.capture(lambda: kernels.all_gather(x, split_at(0, 2, 4)))
        early = passed.wait(0.1) if peers.rank else False
        step()
        passed.set()
        return early

    assert on_each_rank(path, 2, 1, 4, arrive) == [False, False]


@each_path
def test_every_rank_gets_the_sum_of_the_live_rows(path):
    values = np.random.default_rng(0).normal(size=(3, 8, 100)).astype(np.float32)

    def add_up(kernels, peers):
        x = rows_of(kernels, values[peers.rank])
        for x.row_set.count[0] in (0, 7):
            kernels.all_reduce(x)
        return on_host(x.data[:, 0])

    for rank, result in enumerate(on_each_rank(path, 3, 1, 100, add_up)):
        np.testing.assert_array_equal(result, [*(values[0] + values[1] + values[2])[:7], values[rank, 7]])


def shard_of(kernels, stack, shape, members, outputs):
    """Returns some outputs of some of a stack's matrices."""
    rows = [*outputs, *(shape.outputs + each for each in outputs if shape.gated)]
    parts = [Quantised(each.values[rows], each.scales[rows]) if shape.quantisation else each[rows] for each in stack]
    own = replace(shape, outputs=len(outputs), count=len(members))
    return kernels.matrix(kernels.encode(parts[members.start : members.stop], own), own, shape.rows)


@pytest.mark.parametrize("path", ["shm", "gloo", "reference", pytest.param("triton", marks=pytest.mark.full)])
@pytest.mark.parametrize(
    ("split", "weighs_input", "rule"),
    [
        (ExpertSplit(False, split_at(0, 24, 40), split_at(0, 32, 72)), False, Quantisation("int4", 32, 1, 16)),
        (ExpertSplit(False, split_at(0, 1, 7, 40), split_at(0, 50, 51, 72)), True, None),
        (ExpertSplit(True, split_at(0, 2, 5), split_at(0, 32, 72)), True, None),
        (ExpertSplit(True, split_at(0, 1, 3, 5), split_at(0, 0, 32, 72)), False, None),
    ],
    ids=["TP 2", "TP 3", "EP 2", "EP 3"],
)
def test_sharded_experts_give_the_bits_of_one_rank(path, split, weighs_input, rule):
    random, ranks, hidden, width, experts = np.random.default_rng(0), len(split.parts), 72, 40, 5
    rows = 6 if interpreted(path) else 400  # several waves
    shapes = MatrixShape(width, hidden, experts, True, rule), MatrixShape(hidden, width, experts, False, rule)
    stacks = [[random_matrix(random, shape)[0] for _ in range(experts)] for shape in shapes]
    x, shared = random.normal(size=(2, rows, hidden))
    choices = np.hstack((random.random((rows, experts)).argsort()[:, :3], random.random((rows, 3))))
    counts = (rows,) if interpreted(path) else (1, 0, rows - 1)

    def run(kernels, peers=None):
        members, outputs = range(experts), [range(width), range(hidden)]
        if peers and split.expert_parallel:
            members = split.parts[peers.rank]
        elif peers:
            outputs = [split.parts[peers.rank], split.outputs[peers.rank]]
        up, down = (shard_of(kernels, stacks[i], shapes[i], members, outputs[i]) for i in range(2))
        inputs, results = rows_of(kernels, x), []
        chosen, out = (replace(rows_of(kernels, each), row_set=inputs.row_set) for each in (choices, shared))
        for inputs.row_set.count[0] in counts:
            kernels.experts(inputs, chosen, up, down, weighs_input, out, adds=not weighs_input, split=split)
            kernels.all_gather(out, split.outputs)
            results.append(on_host(out.data[:, 0]).copy())
        return results

    alone = run(open_back_end(BEST if path in ("shm", "gloo") else path))
    for results in on_each_rank(path, ranks, 4, hidden, run):
        np.testing.assert_allclose(results, alone, rtol=0, atol=1e-5 if path == "reference" else 0)


@pytest.mark.parametrize("columns", [split_at(0, 2, 5), split_at(0, 0, 0), split_at(0, 1, 2, 4)])
def test_columns_that_do_not_fit_are_refused(columns):
    kernels = native()
    kernels.join(ThreadPeers.stage(2, True)[0], 1, 4)
    with pytest.raises(ValueError, match=r"cannot gather|3 parts for 2 ranks"):
        kernels.all_gather(rows_of(kernels, np.ones((1, 4))), columns)


def test_a_rank_alone_changes_nothing():
    kernels = native()
    kernels.join(ThreadPeers.stage(1, True)[0], 1, 4)
    x = rows_of(kernels, np.ones((1, 4)))
    kernels.all_reduce(x)
    assert (kernels.reductions, kernels.reduction_bytes, x.data.sum()) == ("", 0, 4)


def test_a_lost_peer_ends_the_replay_with_its_error():
    peers, kernels = ThreadPeers.stage(2, False)[0], native()
    kernels.join(peers, 1, 4)
    x = rows_of(kernels, np.ones((1, 4)))
    step = kernels.capture(lambda: (kernels.add(x, x), kernels.all_reduce(x), kernels.add(x, x)))
    peers.barrier.abort()
    with pytest.raises(threading.BrokenBarrierError):
        step()
    assert (x.data == 2).all()


def test_waiting_for_a_peer_is_no_progress_and_lends_the_cores(tmp_path):
    board = tmp_path / "board"
    board.write_bytes(bytes(4096))
    with board.open("r+b") as file:
        early, late = native(board_fd=file.fileno()), native()
    for peers, kernels in zip(ThreadPeers.stage(2, True), (early, late), strict=True):
        kernels.join(peers, 64, 4)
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
