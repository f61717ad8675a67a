"""Ranks that each hold a part of the logits must pick what one that holds them all does."""

import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from splitfire.config import Shape
from splitfire.distributed.link import Link
from splitfire.distributed.local import LocalPeers
from splitfire.distributed.messages import add_draws, read_step, write_plan
from splitfire.distributed.sampling import SpreadSampler
from splitfire.engine.plan import StepPlan
from splitfire.kernels.batch import Batch, Rows
from splitfire.kernels.cpu.backend import NativeKernels
from splitfire.kernels.sampling import Draw, LogitEdits
from splitfire.models.families import read_spec
from splitfire.planning.stages import cut_model
from support.models import save_random_model
from support.native import BEST

RANKS = 3


class CountingLink(Link):
    sent_bytes = 0

    def send_array(self, array):
        self.sent_bytes += array.nbytes
        super().send_array(array)


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return cut_model(read_spec(save_random_model("llama", tmp_path_factory.mktemp("llama"))), Shape(tp=RANKS))


def rows_of(kernels, values):
    row_set = Batch(80, 80, 1, 1).outputs
    row_set.count[0] = len(values)
    rows = Rows(kernels.zeros(80, values.shape[1]), row_set)
    rows.data[: len(values), 0] = values
    return rows


def spread(shards, logits, draws):
    """The tokens, and the bytes that the last rank sent for them."""
    pairs = [tuple(map(CountingLink, socket.socketpair())) for _ in range(1, RANKS)]
    add_draws(step := write_plan(StepPlan()), draws)

    def sample(shard):
        kernels = NativeKernels(BEST, 1, True)
        peers = LocalPeers(shard.rank, RANKS, [pairs[shard.rank - 1][1]] if shard.rank else [near for near, _ in pairs])
        own = rows_of(kernels, logits[:, shard.tokens])
        return SpreadSampler(shard, kernels, peers, own).sample(read_step(step)[1] if shard.rank else draws)

    with ThreadPoolExecutor(RANKS) as threads:
        drawn, *_ = threads.map(sample, shards)
    return drawn, pairs[-1][1].sent_bytes


def test_every_kind_of_row_agrees_with_one_rank(shards):
    edits = LogitEdits(np.int32([3, 100, 210]), np.float32([2, 1, 1.5]), np.float32([-1, 9, 9.5]))
    kinds = [Draw(), Draw(top_logprobs=0), Draw(top_logprobs=20), Draw(top_logprobs=2, edits=edits)]
    kinds += [Draw(1.0, uniform=0.6), Draw(0.7, 30, 0.9, 0.01, 0.3, 5, edits), Draw(2.0, uniform=0.99, top_logprobs=1)]
    draws = kinds * 8  # more sampled rows than are gathered at once
    for words in ([0, 0, 0, 1 << 9, 0, 0, 0], [5, 0, 0xF0F0F0F0, 0, 0, 7, 1 << 18]):  # only some ranks', and everyone's
        draws += [replace(kind, allowed=np.uint32(words)) for kind in kinds[1:6]]
    draws += [Draw(top_logprobs=3, scored_token=token_id) for token_id in (0, 100, 210)]
    logits = np.random.default_rng(0).normal(0, 3, (len(draws), 211)).astype(np.float32)
    logits[0, [200, 70, 150]] = 50
    logits[[7, 11], 205] = np.nan
    kernels = NativeKernels(BEST, 1, True)
    expected, (drawn, _) = kernels.sample(rows_of(kernels, logits), draws), spread(shards, logits, draws)
    assert (drawn[0].token_id, drawn[7].token_id, drawn[11].token_id) == (70, -1, -1)
    for ours, theirs in zip(drawn, expected, strict=True):
        assert (ours.token_id, ours.top_token_ids) == (theirs.token_id, theirs.top_token_ids)
        assert (ours.logprob, *ours.top_logprobs) == pytest.approx((theirs.logprob, *theirs.top_logprobs), abs=1e-5)


def test_a_greedy_row_moves_no_logits(shards):
    logits = np.zeros((1, 211), np.float32)
    assert spread(shards, logits, [Draw(top_logprobs=2)])[1] <= 64 < 4 * 64 <= spread(shards, logits, [Draw(1.0)])[1]
