"""One budget of bytes, divided among the pools of KV and of recurrent state."""

import random
from dataclasses import replace

import pytest

from splitfire.config import GIB, MIB, WorkerConfig
from splitfire.errors import ConfigError
from splitfire.kernels.formats import GpuMemory
from splitfire.kv.spec import KvSpec, StateSpec, Window, capacity_tokens, group_layers
from splitfire.planning import pools
from splitfire.planning.pools import Pools, fewest_pages, gpu_pages, host_pages

FULL, STATE = KvSpec(2, 64, 64), StateSpec(4, 1000)
WINDOWED = KvSpec(4, 32, 32, window=Window(128, chunked=False))


def plain(page_bytes=MIB):
    return Pools(group_layers([FULL]), (page_bytes,), 1024, 8)


def hybrid(context_tokens, max_num_seqs=8, page_bytes=(MIB, 10 * MIB)):
    return Pools(group_layers([STATE, FULL]), page_bytes, context_tokens, max_num_seqs)


@pytest.mark.parametrize(
    ("context_pages", "budget_mib", "pages"),
    [
        (100, 1000, (760, 24)),  # three states for each sequence
        (100, 300, (150, 15)),  # half of the budget
        (200, 300, (200, 10)),  # the context still fits
        (260, 300, (260, 4)),
        (261, 300, (150, 15)),  # it would not fit beside even a few states
        (100, 11, (1, 1)),
    ],
)
def test_recurrent_state_gets_what_its_limits_allow(context_pages, budget_mib, pages):
    assert hybrid(32 * context_pages).divide(budget_mib * MIB) == pages


def test_kv_pools_share_in_proportion_to_what_a_context_needs():
    both = Pools(group_layers([FULL, replace(WINDOWED, window=None)]), (MIB, 2 * MIB), 32 * 90, 8)
    assert both.divide(270 * MIB) == (90, 90)
    assert both.divide(810 * MIB) == (270, 270)


@pytest.mark.parametrize(
    ("context_pages", "budget_mib", "pages"),
    [
        (500, 1000, (760, 120)),  # three windows for each sequence
        (900, 1000, (900, 50)),  # what the context leaves
        (5000, 1000, (920, 40)),  # a window for each sequence, however long the context
        (5000, 100, (50, 25)),  # half of the budget
        (5000, 16, (6, 5)),  # one whole window
        (10, 100, (50, 25)),
        (5, 150, (50, 50)),  # in proportion, where that gives windows more
    ],
)
def test_a_pool_of_windows_has_room_for_many_sequences(context_pages, budget_mib, pages):
    assert (
        Pools(group_layers([FULL, WINDOWED]), (MIB, 2 * MIB), 32 * context_pages, 8).divide(budget_mib * MIB) == pages
    )


def test_any_division_is_within_its_budget_and_holds_a_context_that_fits():
    rng = random.Random(0)
    for _ in range(2000):
        groups = group_layers([FULL, *rng.sample([WINDOWED, STATE, replace(FULL, window=Window(64, True))], 2)])
        sizes = tuple(rng.randint(1, 500) for _ in {group.pool for group in groups})
        each = Pools(groups, sizes, rng.randint(1, 3000), rng.randint(1, 20))
        budget = rng.randint(each.total_bytes(each.least_pages), 3 * each.context_bytes)
        pages = each.divide(budget)
        assert 0 <= budget - each.total_bytes(pages) < sum(sizes)
        assert fewest_pages([pages, each.least_pages]) == each.least_pages
        if budget >= each.context_bytes:
            assert capacity_tokens(groups, pages, each.context_tokens) >= each.context_tokens


def test_a_stage_without_a_layer_of_some_pool_does_not_limit_that_pool():
    stages = hybrid(3200, page_bytes=(0, 10 * MIB)), hybrid(3200, page_bytes=(MIB, 0))
    assert fewest_pages(stage.divide(1000 * MIB) for stage in stages) == (1000, 24)


def test_the_default_budget_holds_a_long_context_and_many_states(monkeypatch):
    monkeypatch.setattr(pools, "available_memory_bytes", lambda: 100 * GIB)
    long = hybrid(32 * 4096, max_num_seqs=128)
    assert host_pages(WorkerConfig(), long, long, GIB) == (4096, 32)


def test_a_budget_below_one_block_and_one_state_is_refused():
    with pytest.raises(ConfigError, match=f"recurrent state, takes {11 * MIB} bytes"):
        host_pages(WorkerConfig(kv_cache_bytes=10 * MIB), hybrid(64), hybrid(64), 0)


@pytest.mark.parametrize("workers", [1, 2, 3, 7])
@pytest.mark.parametrize("cache_bytes", [0, GIB])
def test_the_default_pools_of_a_host_fit_together(workers, cache_bytes, monkeypatch):
    monkeypatch.setattr(pools, "available_memory_bytes", lambda: 3 * GIB)
    config = WorkerConfig(host_workers=workers, weight_cache_bytes=cache_bytes)
    pools_bytes = workers * plain().total_bytes(host_pages(config, plain(), plain(), 300 * MIB))
    spare_bytes = 3 * GIB - 300 * MIB * (1 if cache_bytes else workers)
    assert 0.55 * spare_bytes < pools_bytes <= 0.6 * spare_bytes


def test_the_flag_is_the_whole_workers_and_a_host_needs_room_for_its_own_ranks_only(monkeypatch):
    monkeypatch.setattr(pools, "available_memory_bytes", lambda: GIB)
    a_quarter_here = plain(4 * MIB), plain(), 300 * MIB
    assert host_pages(WorkerConfig(kv_cache_bytes=2 * GIB), *a_quarter_here) == (512,)
    with pytest.raises(ConfigError, match="too little memory"):
        host_pages(WorkerConfig(kv_cache_bytes=3 * GIB), *a_quarter_here)


def gpu_pool_gib(share, free_gib, **settings):
    """On one of two ranks, once its 10 GiB of the model are in a GPU of 80 GiB."""
    config = WorkerConfig(gpu_memory_utilization=share, **settings)
    memory = GpuMemory(0, 80 * GIB, int(free_gib * GIB), 10 * GIB)
    return gpu_pages(config, plain(2 * MIB), plain(), 10 * GIB, memory, 10 * GIB)[0] / 1024


def test_a_gpus_pool_takes_what_is_measured_to_be_free():
    for runtime_gib in (0.5, 3):  # less than the estimate, and more
        assert gpu_pool_gib(0.95, 70 - runtime_gib) == pytest.approx(76 - 10 - runtime_gib, abs=0.002)
    assert gpu_pool_gib(1, 69) == 69
    assert gpu_pool_gib(0.95, 69, kv_cache_bytes=8 * GIB) == 4  # this rank's half


def test_workers_on_one_gpu_get_the_same_whichever_is_first():
    first, second = gpu_pool_gib(0.475, 80 - 2 * 11.5), gpu_pool_gib(0.475, 80 - 38 - 11.5)
    assert first == second == pytest.approx(38 - 11.5, abs=0.002)


def test_gpu_memory_that_others_hold_is_not_counted_on():
    assert gpu_pool_gib(0.95, 9) == pytest.approx(5, abs=0.002)
    with pytest.raises(ConfigError, match=r"takes 10240 MiB .* leaves 921\d MiB \(of 81920 MiB, with 13312 MiB free"):
        gpu_pool_gib(0.95, 3)
