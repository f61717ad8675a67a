"""Gated DeltaNet on every back end: its results, its state pages, and the same bits however the work is cut."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5 as oracle

from splitfire.kernels.batch import NO_PAGE, STATE_SNAPSHOT, STATE_SOURCE, STATE_TARGET, Batch
from splitfire.kernels.checks.rig import Rig, read
from splitfire.kernels.deltanet import DeltaNetHead
from splitfire.kv.spec import StateShape
from support.native import BACK_ENDS, each_back_end, each_isa, interpreted, native, on_host, open_back_end

PUBLISHED, ODD, SMALL = DeltaNetHead(128, 128, 3, 4), DeltaNetHead(21, 40, 2, 3), DeltaNetHead(16, 32, 1, 4)
HEADS, PAGES = 2, 5


class Layer:
    """One recorded operation, over a cache that starts full of NaN."""

    def __init__(self, kernels, head, heads=HEADS, **constants):
        self.rig, self.batch = Rig(kernels), Batch(128, 1, 4, 1)
        cache = kernels.state_cache(StateShape(2, heads, head.state_values), PAGES)
        cache.data[:] = np.nan
        self.inputs = self.rig.empty(self.batch.tokens, inputs_for(head, 0).shape[2], heads)
        call = self.rig.deltanet_call(head, cache, self.batch, self.inputs)
        self.call = replace(call, **{name: self.rig.constant(values) for name, values in constants.items()})
        self._step = kernels.capture(lambda: kernels.gated_deltanet(self.call))

    def run(self, *sequences):
        """Each sequence is its inputs, its source page, and its targets and snapshots as {row: page}."""
        batch, lengths = self.batch, [len(inputs) for inputs, *_ in sequences]
        batch.tokens.count[0] = count = sum(lengths)
        batch.tokens.sequences[:count] = np.repeat([3, 0, 2][: len(lengths)], lengths)
        self.inputs.data[:count] = self.rig.constant(np.concatenate([inputs for inputs, *_ in sequences]))
        batch.state_pages[:] = NO_PAGE
        for first, (_, source, *writes) in zip(np.cumsum([0, *lengths]), sequences, strict=False):
            batch.state_pages[first, STATE_SOURCE] = source
            for column, pages in zip((STATE_TARGET, STATE_SNAPSHOT), writes, strict=False):
                batch.state_pages[[first + row for row in pages], column] = list(pages.values())
        self._step()
        return np.split(read(self.call.out), np.cumsum(lengths)[:-1])

    @property
    def pages(self):
        return on_host(self.call.cache.data)[:, 1].copy()


def inputs_for(head, tokens, seed=0):
    width = head.channels + head.value_heads * (head.value_dim + 2)
    return np.random.default_rng(seed).normal(size=(tokens, HEADS, width)).astype(np.float32)


@torch.no_grad()
def expected(call):
    """Returns what transformers' chunked form gives for the one sequence in the call's buffers."""
    head = call.head
    q, k, v, z, b, a = (torch.tensor(read(getattr(call, name))).flatten(1)[None] for name in "qkvzba")
    taps, a_log, dt_bias, weight = (
        torch.tensor(on_host(each)) for each in (call.conv_weight, call.a_log, call.dt_bias, call.norm_weight)
    )
    mixed = oracle.causal_conv1d_fn(torch.cat([q, k, v], 2).mT, taps.view(head.conv_taps, -1).T, activation="silu").mT
    q, k, v = mixed.split([q.shape[2], k.shape[2], v.shape[2]], 2)
    out, _ = oracle.torch_chunk_gated_delta_rule(
        q.unflatten(2, (-1, head.key_dim)), k.unflatten(2, (-1, head.key_dim)), v.unflatten(2, (-1, head.value_dim)),
        -a_log.exp() * torch.nn.functional.softplus(a + dt_bias), b.sigmoid(), use_qk_l2norm_in_kernel=True,
    )  # fmt: skip
    norm = oracle.Qwen3_5RMSNormGated(head.value_dim, call.norm_eps)
    norm.weight.copy_(weight)
    return norm(out, z.view(out.shape)).numpy().reshape(read(call.out).shape)


@each_back_end
@pytest.mark.parametrize("head", [PUBLISHED, ODD, replace(SMALL, conv_taps=1)], ids=["published", "odd", "one tap"])
def test_results_match_transformers(back_end, head):
    layer, tokens = Layer(open_back_end(back_end), head), 70
    if interpreted(back_end):
        tokens = 2 if head == PUBLISHED else 5
    (out,) = layer.run((inputs_for(head, tokens), NO_PAGE))
    np.testing.assert_allclose(out, expected(layer.call), rtol=1e-4, atol=1e-4)
    assert np.isnan(layer.pages).all()


@each_back_end
def test_extreme_gates_match_transformers(back_end):
    """One head forgets everything at once. The other has a time step so small that 1 + e^x would round it away."""
    layer = Layer(open_back_end(back_end), SMALL, a_log=[5, 17], dt_bias=[100, -18])
    inputs = inputs_for(SMALL, 6)
    inputs[2:4, :, -2] = [[200], [-200]]
    (out,) = layer.run((inputs, NO_PAGE))
    np.testing.assert_allclose(out, expected(layer.call), rtol=1e-3, atol=1e-3)


@each_back_end
def test_chunks_batches_snapshots_and_drafts_change_no_bit(back_end):
    head, tokens = (SMALL, 9) if interpreted(back_end) else (PUBLISHED, 75)
    layer, inputs, other = Layer(open_back_end(back_end), head), inputs_for(head, tokens), inputs_for(head, 2, seed=1)
    (whole,) = layer.run((inputs, NO_PAGE, {tokens - 1: 0}, {3: 1}))
    final, fourth = layer.pages[:2]

    _, first = layer.run((other, NO_PAGE, {1: 4}), (inputs[:1], NO_PAGE, {0: 2}))
    drafted, _ = layer.run((np.concatenate([inputs[1:3], other]), 2, {0: 2}), (other, 4, {1: 4}))
    second = layer.run((inputs[2:3], 2, {0: 2}))[0]
    rest = layer.run((inputs[3:], 2, {tokens - 4: 2}, {0: 3}))[0]
    np.testing.assert_array_equal(np.concatenate([first, drafted[:1], second, rest]), whole)
    np.testing.assert_array_equal(drafted[1], whole[2])
    np.testing.assert_array_equal(layer.pages[2:4], [final, fourth])

    (resumed,) = layer.run((inputs[4:], 1, {tokens - 5: 3}, {tokens - 5: 4}))
    np.testing.assert_array_equal(resumed, whole[4:])
    np.testing.assert_array_equal(layer.pages, [final, fourth, final, final, final])
    assert np.isfinite(final).all() and np.isnan(on_host(layer.call.cache.data)[:, 0]).all()


@each_isa
def test_a_head_gets_the_same_bits_alone_and_on_any_threads(isa):
    inputs, both = inputs_for(ODD, 40), Layer(native(isa, threads=3), ODD)
    (out,) = both.run((inputs, NO_PAGE, {39: 0}))
    parts = np.split(both.call.conv_weight.reshape(ODD.conv_taps, -1), [HEADS * 21, HEADS * 42], axis=1)
    taps = np.hstack([np.split(part, HEADS, axis=1)[1] for part in parts]).reshape(-1)
    gates = {"a_log": both.call.a_log[2:], "dt_bias": both.call.dt_bias[2:]}
    alone = Layer(native(isa, threads=1), ODD, 1, conv_weight=taps, **gates)
    np.testing.assert_array_equal(alone.run((inputs[:, 1:], NO_PAGE, {39: 0}))[0], out[:, 1:])
    np.testing.assert_array_equal(alone.pages[0], both.pages[0, 1:])


@pytest.mark.parametrize("back_end", BACK_ENDS[1:])
def test_every_back_end_stores_the_references_layout(back_end):
    layers = [Layer(open_back_end(each), ODD) for each in (back_end, "reference")]
    for layer in layers:
        layer.run((inputs_for(ODD, 3), NO_PAGE, {2: 0}, {0: 1}))
    np.testing.assert_allclose(layers[0].pages, layers[1].pages, atol=1e-5)
