"""Copies between each back end's pages and stored blocks."""

import numpy as np
import pytest

from splitfire.kv.spec import StateShape
from support.native import BEST, on_host, open_back_end


@pytest.mark.parametrize("back_end", ["reference", BEST, "triton"])
def test_a_state_snapshot_is_the_first_units_of_its_page(back_end):
    kernels = open_back_end(back_end)
    cache = kernels.state_cache(StateShape(2, 3, 20), 3)
    cache.data[:] = 1
    values = np.random.default_rng(0).normal(size=(4, 22)).astype(np.float32)[:, :20]
    kernels.copier(cache).import_page(1, 7, values.view(np.uint8))
    expected = np.ones((3, 6, 20), np.float32)
    expected[1, :4] = values
    assert np.array_equal(on_host(cache.data).reshape(3, 6, 20), expected)
    block = np.zeros((5, 88), np.uint8)[:, :80]
    kernels.copier(cache).export_page(1, 100, block)
    assert np.array_equal(block.view(np.float32), expected[1, :5])
