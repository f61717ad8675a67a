import pytest

from splitfire.kernels.collectives import collective_bytes
from splitfire.kernels.formats import Backend, Storage


@pytest.mark.parametrize("backend", Backend)
@pytest.mark.parametrize("sizes", [(1, 512, 576), (2, 3, 40), (3, 512, 576), (8, 2048, 7168), (64, 1, 16384)])
def test_the_plan_counts_what_the_collectives_allocate(backend, sizes):
    assert Storage(backend).layout.reduction_bytes(*sizes) == collective_bytes(backend is Backend.GPU, *sizes)
