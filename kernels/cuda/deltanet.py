"""Launches the Gated DeltaNet operation."""

from functools import partial

import numpy as np
import torch
from triton import next_power_of_2

from splitfire.kernels.batch import Integers, RowSet
from splitfire.kernels.cuda.jit import deltanet as kernels
from splitfire.kernels.cuda.layout import ceil_div
from splitfire.kernels.cuda.rowwise import block_for, cut_lines
from splitfire.kernels.cuda.step import Step, identity, strided
from splitfire.kernels.deltanet import DeltaNetCall

_CONVOLVED_ROWS = 4  # by one program


def gated_deltanet(step: Step, call: DeltaNetCall) -> None:
    head, row_set, heads = call.head, call.q.row_set, call.q.data.shape[1]
    rows, count, sequences = step.bound(row_set), step.count(row_set), len(row_set.page_tables)
    key = ("deltanet", identity(row_set.count))
    runs, first_rows = step.derived(key, [sequences + 2, row_set.capacity], partial(_find_runs, row_set))
    normed = step.scratch(torch.float32, rows, heads, 2, head.key_dim)
    operands = (*strided(call.q), *strided(call.k), *strided(call.v), *strided(call.out))
    states = call.cache.data[:, call.layer]
    paging = (states, states.stride(0), head.state_values, step.ints(call.state_pages.reshape(-1)))
    sizes = {"KEY": head.key_dim, "KEY_BLOCK": block_for(head.key_dim), "TAPS": head.conv_taps}
    value_sizes = {"VALUE": head.value_dim, "VALUE_HEADS": head.value_heads}
    values, strips = head.values_dim, head.value_heads * head.strips
    step.launch(
        kernels.deltanet_convolve, (ceil_div(rows, _CONVOLVED_ROWS), heads),
        *operands, normed, call.conv_weight, *paging, first_rows, heads, count,
        **sizes, VALUES=values, VALUES_BLOCK=block_for(values), ROWS=_CONVOLVED_ROWS,
    )  # fmt: skip
    step.launch(
        kernels.deltanet_recur, (min(rows, sequences), heads, strips),
        *operands, *strided(call.b), *strided(call.a), normed, call.a_log, call.dt_bias, *paging, runs, heads,
        **sizes, **value_sizes, STRIPS=head.strips,
        TAPS_BLOCK=next_power_of_2(head.conv_taps), SHARE=block_for(ceil_div(head.channels, strips)),
    )  # fmt: skip
    grid, cut = cut_lines(rows * heads * head.value_heads, head.value_dim)
    gating = (*strided(call.out), *strided(call.z), call.norm_weight, float(call.norm_eps))
    step.launch(kernels.deltanet_norm, grid, *gating, heads, count, **value_sizes, **cut)


def _find_runs(row_set: RowSet, runs: Integers, first_rows: Integers) -> None:
    """Fills in where each sequence's rows start, as `deltanet_recur` takes it, and each row's sequence's first row."""
    count = row_set.count[0]
    bounds = np.append(np.flatnonzero(np.diff(row_set.sequences[:count], prepend=-1)), count)
    runs[0], runs[1 : len(bounds) + 1] = len(bounds) - 1, bounds
    first_rows[:count] = np.repeat(bounds[:-1], np.diff(bounds))
