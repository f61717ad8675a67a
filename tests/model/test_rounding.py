"""`--quantization`, at load and through `pack`."""

import json
import shutil
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
import torch

from splitfire.errors import CheckpointError, ConfigError
from splitfire.kernels.formats import Storage
from splitfire.loading.checkpoint import open_checkpoint
from splitfire.loading.matching import match_weights
from splitfire.models.families import read_spec
from splitfire.models.shard import Shard, list_weights
from splitfire.planning.memory import weight_bytes
from support.cli import invoke
from support.cluster import FULL
from support.models import CONFIGS, HYBRIDS, WRAPPED, edited, random_tokens, save_random_model, servable_model
from support.native import native, open_back_end
from support.shards import logits_in_chunks, open_sharded, open_whole

TOKENS = random_tokens(70)
MODELS = [*CONFIGS, *WRAPPED, *HYBRIDS] if FULL else ["llama-biased", "llama4", "kimi"]
ONE_THREAD = partial(native, threads=1)
each_method = pytest.mark.parametrize("method", ["int8", "int4"])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name: servable_model(name, tmp_path_factory.mktemp(name)))


def logits(folder, method=None, kernels=ONE_THREAD, chunks=(70,), tokens=TOKENS, **layout):
    return logits_in_chunks(open_sharded(folder, kernels, quantisation=method, **layout), tokens, chunks)


def distance(ours, theirs):
    """The median over positions, since one rounding can send a token to another expert."""
    return np.median(np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1))


def pack(source, target, method):
    outcome = invoke("pack", str(source), str(target), "--quantization", method)
    assert outcome.status == 0, outcome
    return target


@each_method
@pytest.mark.parametrize("name", MODELS)
def test_the_logits_stay_near_and_have_the_same_bits_in_any_chunks_and_layout(saved, name, method):
    rounded = logits(saved(name), method)
    # The hybrids are twice as deep, and random layers amplify any error. Unrelated logits would be 1.4 apart.
    near, far = (0.25, 0.8) if name in HYBRIDS else (0.1, 0.6)
    assert 0.001 < distance(rounded, logits(saved(name))) < (near if method == "int8" else far)
    assert distance(rounded, logits(saved(name), method, partial(open_back_end, "reference"))) < near
    has_experts = any(layer.mlp.has_experts for layer in read_spec(saved(name)).layers)
    for layout in ({"tp": 3}, {"tp": 2, "pp": 2, "expert_parallel": has_experts}):
        np.testing.assert_array_equal(logits(saved(name), method, chunks=(37, 1, 1), **layout), rounded)


@pytest.mark.full
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("name", "method"), [("llama4", "int4"), ("granite-moe", "int8")])
def test_the_triton_kernels_agree_with_the_reference(tmp_path, name, method):
    folder = save_random_model(name, tmp_path, torch.bfloat16, {"num_hidden_layers": 2})
    run = partial(logits, folder, method, chunks=(6, 1), tokens=TOKENS[:7])
    assert distance(run(partial(open_back_end, "triton")), run(partial(open_back_end, "reference"))) < 0.03


@pytest.mark.parametrize(("name", "method"), list(zip(MODELS, ["int4", "int8"] * len(MODELS), strict=False)))
def test_a_packed_folder_gives_the_bits_of_rounding_at_load_in_any_layout(saved, tmp_path, name, method):
    packed, expected = pack(saved(name), tmp_path / "packed", method), logits(saved(name), method)
    np.testing.assert_array_equal(logits(packed), expected)
    np.testing.assert_array_equal(logits(packed, method, tp=3), expected)
    assert (packed / "tokenizer.json").read_bytes() == (saved(name) / "tokenizer.json").read_bytes()


def test_a_checkpoint_with_other_names_or_a_copy_of_its_embedding_is_packed_too(tmp_path):
    other_names = save_random_model("kimi", tmp_path / "a", save_original_format=False)
    stored_head = edited(save_random_model("llama", tmp_path / "b"), tmp_path / "c", tie_word_embeddings=True)
    for index, folder in enumerate((other_names, stored_head)):
        np.testing.assert_array_equal(logits(pack(folder, tmp_path / str(index), "int4")), logits(folder, "int4"))


def test_a_folder_of_version_1_still_opens():
    folder = Path(__file__).with_name("rounded_v1")
    results = logits(folder, kernels=partial(open_back_end, "reference"), tokens=[1, 5, 9, 2])
    np.testing.assert_allclose(results[-1, :4], [-0.87376, -0.138262, -0.354882, -0.350393], atol=1e-4)


def test_each_rounding_has_its_own_digest_and_the_planned_size(saved):
    folder, kernels = saved("llama4"), native(packed=False)
    loaded = {method: open_whole(folder, kernels, quantisation=method) for method in (None, "int8", "int4")}
    assert len({rank.weights.digest for rank in loaded.values()}) == 3
    assert len({rank.shard.spec.digest() for rank in loaded.values()}) == 1  # so a gateway needs no flag
    for rank in loaded.values():
        assert rank.weights.size_bytes == weight_bytes(list_weights(rank.shard), Storage(packed=False))


def test_routers_stay_lossless_and_sensitive_matrices_get_more_bits(saved):
    weights = list_weights(Shard.whole(read_spec(saved("kimi"), "int4")))
    bits = {each.name.removeprefix("1."): each.rounded and each.rounded.format.bits for each in weights}
    assert [bits[name] for name in ("embedding", "head", "qkv", "experts.up", "router", "head_keys")] == [
        6,
        6,
        5,
        4,
        None,
        None,
    ]


def test_a_quantised_checkpoint_takes_only_its_own_method(saved, tmp_path):
    fp8, packed = saved("deepseek-fp8"), pack(saved("llama4"), tmp_path / "packed", "int4")
    assert read_spec(fp8, "fp8") == read_spec(fp8)
    for folder, method, cause in (
        (fp8, "int8", "already in fp8"),
        (packed, "int8", "already in int4"),
        (saved("llama4"), "fp8", "not quantised"),
    ):
        with pytest.raises(ConfigError, match=cause):
            read_spec(folder, method)
    outcome = invoke("pack", str(packed), str(tmp_path / "again"), "-q", "int4")
    assert outcome.status and "already quantised" in str(outcome) and not (tmp_path / "again").exists()
    outcome = invoke("plan", str(fp8), "--gpus=1xH100", "--quantization=awq")
    assert outcome.status and "'awq' is not supported" in str(outcome)


def test_a_packed_folder_that_does_not_match_its_config_is_refused(saved, tmp_path):
    packed = tmp_path / "plain"
    assert invoke("unpack", pack(saved("llama4"), tmp_path / "first", "int4"), packed).status == 0
    section = json.loads((packed / "config.json").read_text())["quantization_config"]
    for change, cause in (({"version": 2}, "upgrade Splitfire"), ({"format": "int8"}, "no tensor splitfire.embedding")):
        changed = edited(packed, tmp_path / "changed", quantization_config=section | change)
        with pytest.raises(CheckpointError, match=cause):
            match_weights(open_checkpoint(changed), Shard.whole(read_spec(changed)))
        shutil.rmtree(changed)


def test_pack_rounds_only_by_its_flag_and_says_so_and_the_result_has_checksums(saved, tmp_path):
    lossless = invoke("pack", saved("llama4"), tmp_path / "a", env={"SPLITFIRE_QUANTIZATION": "int4"})
    assert lossless.status == 0 and read_spec(tmp_path / "a").names.method is None
    assert "rounded to int4" in invoke("pack", saved("llama4"), tmp_path / "b", "-q", "int4").stdout
    (path,) = (tmp_path / "b").glob("*.safetensors")
    data = bytearray(path.read_bytes())
    data[-100] ^= 1
    path.write_bytes(data)
    with pytest.raises(CheckpointError, match="checksum"):
        logits(tmp_path / "b")


def test_plan_counts_the_rounded_weights(saved, tmp_path):
    folder = edited(saved("llama"), tmp_path / "wide", hidden_size=3072, intermediate_size=8192, head_dim=128)

    def planned(*flags):
        return json.loads(invoke("plan", str(folder), "--gpus=1xH100", "--json", *flags).stdout)

    dense, int8, int4 = planned("--weights=dense"), planned("-q", "INT8"), planned("--quantization=int4")
    shares = [16 * each["weight_bytes_per_gpu"] / dense["weight_bytes_per_gpu"] for each in (int8, int4)]
    assert shares == pytest.approx([8.13, 4.5], abs=0.15)
    assert int4["flags"][-2:] == ["--quantization", "int4"]
