"""Places beyond 2^31 elements. Without a GPU, the memory is sparse: what is never touched costs nothing."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from splitfire.kernels.cuda import matmul
from splitfire.kernels.cuda.staging import Staged
from splitfire.kernels.cuda.tilings import MatmulTiling
from splitfire.kernels.interface import Matrix
from splitfire.kernels.shapes import MatrixShape, Quantisation
from splitfire.kv.spec import KvShape
from support.native import on_host, open_back_end, random_matrix, rows_of


def test_the_last_page_of_a_huge_pool_serves_as_the_first_does():
    kernels, shape = open_back_end("triton"), KvShape(2, 1, 64, 64, False)
    pages = 2**31 // (kernels.storage.page_bytes(shape) // 2) + 2
    cache, inputs = kernels.kv_cache(shape, pages), np.random.default_rng(0).normal(size=(9, 256))
    results = []
    for page in (0, pages - 1):
        rows = rows_of(kernels, inputs)
        queries, keys, values, out = (rows.columns(first, 64) for first in range(0, 256, 64))
        rows.row_set.page_tables[:], rows.row_set.positions[:] = page, range(9)
        kernels.write_kv(cache, 1, keys, values)
        assert torch.equal(cache.data[page, 1, 0, :9], rows.data[:, 0, 64:192].bfloat16())
        kernels.attend(cache, 1, queries, 0.1, out)
        rows.row_set.count[0], rows.row_set.positions[0] = 1, 8
        kernels.attend(cache, 1, queries, 0.1, out)
        results.append(on_host(out.data))
        cache.data[0] = torch.nan
    np.testing.assert_array_equal(*results)

    block = np.zeros((2, 9 * 256), np.uint8)
    kernels.copier(cache).export_page(pages - 1, 9, block)
    kernels.copier(cache).import_page(pages - 2, 9, block)
    assert torch.equal(cache.data[-2, 1, 0, :9], cache.data[-1, 1, 0, :9])


@pytest.mark.parametrize(("packed", "rule"), [(False, None), (True, None), (True, Quantisation("int4", 32, 1, 16))])
def test_the_end_of_a_huge_stack_serves_as_a_small_one_does(packed, rule):
    kernels, random, shape = open_back_end("triton", packed=packed), np.random.default_rng(0), MatrixShape(64, 256)
    shape = replace(shape, quantisation=rule)
    small = kernels.matrix(kernels.encode([random_matrix(random, shape)[0]], shape), shape)
    count = 2**31 // len(small.data.parts[0]) + 2

    def at_the_end(part):
        whole = torch.empty(
            count * len(part) if part is not small.data.parts[3] else count, dtype=part.dtype, device=part.device
        )
        own = len(whole) // count
        whole[-own:] = part[:own]
        return whole

    *parts, escapes = small.data.parts
    huge = replace(small.data, parts=(*(None if part is None else at_the_end(part) for part in parts), escapes))
    x = rows_of(kernels, random.normal(size=(2, 256)))
    expected, found = (rows_of(kernels, np.zeros((2, 64))) for _ in range(2))
    kernels.linear(x, small, expected)

    # Sorting so many experts would take the interpreter too long, so the list of work is written here.
    tiles, order = (
        torch.tensor(each, dtype=torch.int32, device=kernels.device) for each in ([2, count - 1, 0], [0, 1])
    )

    def multiply(step):
        work = matmul._Work(MatmulTiling(64, 16, 1, 3), 1, matmul._partials(step), tiles=tiles, order=order)
        matmul._multiply(step, Staged(x.data), huge, found.data, work)

    kernels._run(multiply)
    assert torch.equal(found.data, expected.data)

    if rule is None:  # then the stack is also one tall matrix
        tall = replace(shape, outputs=64 * count)
        expected, found = (rows_of(kernels, np.zeros((1, 256))) for _ in range(2))
        kernels.embed(small, np.int32([63]), expected)
        kernels.embed(Matrix(replace(huge, shape=tall), tall), np.int32([tall.outputs - 1]), found)
        assert torch.equal(found.data, expected.data)
