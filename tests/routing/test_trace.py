"""An hour of production traffic, which is not in the repository, through the router and the workers' pools."""

import os
from pathlib import Path

import pytest

from splitfire.bench.trace import read_trace
from support.cluster import FULL
from support.simulation import Prompt, Simulation, one_lru_hits

TRACE = os.environ.get("SPLITFIRE_TEST_TRACE")
ONE_LRU = {5_000: 0.112, 10_000: 0.212, 20_000: 0.288, 50_000: 0.355, 2_000_000: 0.366}


@pytest.fixture(scope="module")
def prompts():
    if not TRACE:
        pytest.skip("set SPLITFIRE_TEST_TRACE to the path of Mooncake's conversation trace")
    return list(map(Prompt, read_trace(Path(TRACE))))


@pytest.mark.parametrize("blocks", ONE_LRU if FULL else [10_000])
def test_eight_workers_hit_as_one_cache_does_and_share_the_work(prompts, blocks):
    assert one_lru_hits(prompts, blocks) == pytest.approx(ONE_LRU[blocks], abs=0.0005)
    outcome = Simulation(8, blocks // 8).run(prompts)
    assert outcome.hits >= 0.98 * ONE_LRU[blocks]
    assert outcome.imbalance <= 1.2
