"""What every kind of layer relies on, and what every kind must do."""

import dataclasses
import pkgutil
from importlib import import_module

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from splitfire.kernels.batch import Rows
from splitfire.kernels.checks.rig import batch_of
from splitfire.kernels.reference.backend import ReferenceKernels
from splitfire.loading.checkpoint import open_checkpoint
from splitfire.loading.reading import read_vector
from splitfire.models import layers, rope, spec
from splitfire.models.parallel import TpRank
from splitfire.models.rope_table import rope_table
from splitfire.models.tensor_names import TensorNames
from splitfire.models.weights import WeightSlicer
from support.gpu import DEVICE, TritonKernels
from support.native import native, on_host

MODULES = [
    spec,
    rope,
    *(import_module(f"{layers.__name__}.{each.name}") for each in pkgutil.iter_modules(layers.__path__)),
]
SETTINGS = {
    kind
    for module in MODULES
    for kind in vars(module).values()
    if dataclasses.is_dataclass(kind) and hasattr(kind, "config_text")
}


STORAGE_ONLY = {"rows_by_head"}  # these say how tensors are stored, which changes no arithmetic


def example(kind):
    if not dataclasses.is_dataclass(kind):
        return 3
    return kind(**{f.name: example(f.type) for f in dataclasses.fields(kind) if f.default is dataclasses.MISSING})


def variants(settings):
    """Each copy that differs in one field at any depth, with that field's name."""
    for name in {field.name for field in dataclasses.fields(settings)} - STORAGE_ONLY:
        value = getattr(settings, name)
        for changed, other in variants(value) if dataclasses.is_dataclass(value) else [(name, -7)]:
            yield changed, dataclasses.replace(settings, **{name: other})


@pytest.mark.parametrize("kind", sorted(SETTINGS, key=str))
def test_every_setting_reaches_the_frozen_text(kind):
    settings = example(kind)
    for name, other in variants(settings):
        assert other.config_text() != settings.config_text(), name


@pytest.mark.parametrize("size", range(1, 13))
def test_ranks_divide_heads_and_outputs_without_gaps(size):
    ranks = TpRank(0, size, False, 96).peers
    assert [column for rank in ranks for column in rank.outputs()] == list(range(96))
    assert [head for rank in ranks for head in rank.query_heads(12, 3)] == list(range(12))
    for rank in ranks:
        assert rank.outputs()
        assert {head // 4 for head in rank.query_heads(12, 3)} == set(rank.cache_heads(3))
    writers = [rank for rank in ranks if rank.index == rank.sharers(3).start]
    assert [head for rank in writers for head in rank.cache_heads(3)] == [0, 1, 2]


def test_vectors_are_cut_from_tensors_of_any_rank(tmp_path):
    conv, scale = np.arange(40, dtype=np.float32).reshape(5, 2, 4), np.float32([0.5, -1, 2])
    save_file({"conv": conv, "norm.weight": scale}, tmp_path / "model.safetensors")
    checkpoint, cut = open_checkpoint(tmp_path), WeightSlicer(TpRank(0, 1, False, 3), TensorNames(), norm_offset=1)
    slices = [cut.tensor("conv", conv.shape, part) for part in (range(1, 2), range(3, 5))]
    assert cut.vector("v", *slices).width == 24
    assert read_vector(checkpoint, cut.vector("v", *slices)).tolist() == conv[[1, 3, 4]].ravel().tolist()
    by_column = read_vector(checkpoint, cut.vector("v", *slices, transposed=True))
    assert by_column.tolist() == conv[[1, 3, 4]].reshape(-1, 4).T.ravel().tolist()
    assert read_vector(checkpoint, cut.norm("n", "norm", 3)).tolist() == [1.5, 0, 3]


@pytest.mark.parametrize("make_kernels", [native, lambda: ReferenceKernels(1), lambda: TritonKernels(DEVICE)])
@pytest.mark.parametrize("dim", [4, 64])
def test_partial_rope_turns_the_leading_columns_of_each_head(make_kernels, dim):
    kernels, batch = make_kernels(), batch_of([range(5, 8)])
    values = np.random.default_rng(0).standard_normal((3, 2, 4 * dim), np.float32)
    x = Rows(kernels.zeros(batch.tokens.capacity, 8 * dim), batch.tokens).heads(2)
    x.data[:3] = torch.from_numpy(values) if isinstance(x.data, torch.Tensor) else values
    table = kernels.constant(rope_table(rope.Rope(dim, 100, False, None), 8))
    kernels.rope(x.columns(0, dim), table, False, x.columns(0, dim))

    angles = np.arange(5, 8)[:, None, None] * 100 ** (-np.arange(0, dim, 2) / dim)
    turned = (values[..., : dim // 2] + 1j * values[..., dim // 2 : dim]) * np.exp(1j * angles)
    expected = np.concatenate((turned.real, turned.imag, values[..., dim:]), -1)
    np.testing.assert_allclose(on_host(x.data)[:3], expected, atol=1e-5)
