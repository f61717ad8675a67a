"""What `plan` and the runner reckon with is what the back ends take."""

import numpy as np
import pytest

from splitfire.kernels.shapes import MXFP4, MatrixShape, Quantisation
from splitfire.kv.spec import KvShape
from support.native import open_back_end, random_matrix


@pytest.fixture(params=["portable", "portable dense", "reference", "triton", "triton dense"])
def kernels(request):
    name, _, dense = request.param.partition(" ")
    return open_back_end(name, packed=not dense)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        (MatrixShape(576, 577), "BF16"),
        (MatrixShape(40, 128, 9, True), "BF16"),
        (MatrixShape(70, 301), "F16"),
        (MatrixShape(70, 301, 2), "F32"),
        (MatrixShape(70, 1024, 3, True, Quantisation("int4", 32, 1, 16)), "BF16"),
        (MatrixShape(300, 701, 2, False, Quantisation("fp8", 128, 128)), "BF16"),
        (MatrixShape(40, 256, 1, True, Quantisation("fp8", 32, 16)), "BF16"),
        (MatrixShape(64, 99, 1, False, Quantisation("int4", 4096)), "BF16"),
        (MatrixShape(70, 1056, 3, True, MXFP4), "BF16"),
    ],
)
def test_a_matrix_takes_what_was_reckoned(kernels, shape, dtype):
    matrix, _ = random_matrix(np.random.default_rng(0), shape)
    if dtype != "BF16":
        matrix = matrix.astype({"F16": np.float16, "F32": np.float32}[dtype])
    encoded = kernels.encode([matrix] * shape.count, shape)
    assert encoded.size == pytest.approx(kernels.storage.matrix_bytes(shape, dtype), rel=0.01)


@pytest.mark.parametrize("shape", [KvShape(3, 2, 18, 18, False), KvShape(5, 1, 576, 512, True)])
def test_a_page_takes_what_was_reckoned(kernels, shape):
    assert kernels.kv_cache(shape, 3).data.nbytes == 3 * kernels.storage.page_bytes(shape)
