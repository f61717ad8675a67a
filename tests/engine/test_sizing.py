import pytest

from splitfire.config import GIB, MIB, WorkerConfig
from splitfire.engine import sizing


@pytest.mark.parametrize("workers", [1, 2, 3, 7])
@pytest.mark.parametrize("cache_bytes", [0, GIB])
def test_the_default_pools_of_a_host_fit_together(workers, cache_bytes, monkeypatch):
    monkeypatch.setattr(sizing, "available_memory_bytes", lambda: 3 * GIB)
    config = WorkerConfig(host_workers=workers, weight_cache_bytes=cache_bytes)
    pools_bytes = workers * MIB * sizing.pool_pages(config, 1024, page_bytes=MIB, model_bytes=300 * MIB)
    spare_bytes = 3 * GIB - 300 * MIB * (1 if cache_bytes else workers)
    assert 0.55 * spare_bytes < pools_bytes <= 0.6 * spare_bytes
