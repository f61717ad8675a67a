import pytest

from splitfire.config import GIB, MIB, WorkerConfig
from splitfire.errors import ConfigError
from splitfire.planning import sizing


@pytest.mark.parametrize("workers", [1, 2, 3, 7])
@pytest.mark.parametrize("cache_bytes", [0, GIB])
def test_the_default_pools_of_a_host_fit_together(workers, cache_bytes, monkeypatch):
    monkeypatch.setattr(sizing, "available_memory_bytes", lambda: 3 * GIB)
    config = WorkerConfig(host_workers=workers, weight_cache_bytes=cache_bytes)
    pools_bytes = workers * MIB * sizing.pool_pages(config, sizing.PoolNeeds(1, 32, MIB, MIB, 300 * MIB))
    spare_bytes = 3 * GIB - 300 * MIB * (1 if cache_bytes else workers)
    assert 0.55 * spare_bytes < pools_bytes <= 0.6 * spare_bytes


def test_the_flag_is_the_whole_workers_and_a_host_needs_room_for_its_own_ranks_only(monkeypatch):
    monkeypatch.setattr(sizing, "available_memory_bytes", lambda: GIB)
    quarter_here = sizing.PoolNeeds(1, 32, page_bytes=4 * MIB, host_page_bytes=MIB, host_model_bytes=300 * MIB)
    assert sizing.pool_pages(WorkerConfig(kv_cache_bytes=2 * GIB), quarter_here) == 512
    with pytest.raises(ConfigError, match="too little memory"):
        sizing.pool_pages(WorkerConfig(kv_cache_bytes=3 * GIB), quarter_here)
