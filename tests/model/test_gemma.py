"""What only Gemma has: its configs as published, layers that share KV, and per-layer embeddings."""

import json
from functools import cache, partial

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from splitfire.config import KernelChoice, ParallelLayout, WorkerConfig
from splitfire.engine.jobs import Token
from splitfire.engine.policy import DECODE
from splitfire.engine.runner import load_runner
from splitfire.engine.sampler import SamplingParams
from splitfire.errors import CheckpointError, ConfigError
from splitfire.kernels.reference.backend import ReferenceKernels
from splitfire.loading.checkpoint import Checkpoint
from splitfire.models.families import read_spec
from splitfire.models.shard import cache_groups
from splitfire.planning.stages import cut_model
from support.cli import invoke
from support.configs import gemma3, gemma4
from support.engine_rig import Rig, make_job
from support.models import edited, oracle_logprobs, random_tokens, servable_model
from support.native import native
from support.pinned import PUBLISHED
from support.shards import logits_in_chunks, open_sharded, open_whole

TOKENS = random_tokens(70)
E2B = {
    "model_type": "gemma4_text", "hidden_size": 1536, "intermediate_size": 6144, "num_hidden_layers": 35,
    "num_key_value_heads": 1, "num_kv_shared_layers": 20, "use_double_wide_mlp": True,
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
}  # fmt: skip
GEMMA3 = {"model_type": "gemma3_text", "hidden_size": 1152, "intermediate_size": 6912, "num_hidden_layers": 26}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name: servable_model(name, tmp_path_factory.mktemp(name)))


def written(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def published(model):
    if not (path := PUBLISHED / model / "config.json").exists():
        pytest.skip("needs the published configs")
    config = json.loads(path.read_text())
    config.pop("quantization_config", None)
    return config


@pytest.mark.parametrize(
    ("model", "checkpoint_gib"),
    [
        ("google--gemma-3-1b-it", 1.86),
        ("google--gemma-3-27b-it", 50.3),
        ("google--gemma-4-26B-A4B", 47.0),
        ("nvidia--Gemma-4-31B-IT-NVFP4", 57.2),
    ],
)
def test_a_published_config_plans_with_as_many_weights_as_transformers_has(tmp_path, model, checkpoint_gib):
    plan = json.loads(invoke("plan", written(tmp_path, published(model)), "--gpus=1xH100", "--json").stdout)
    with torch.device("meta"):
        text = transformers.AutoConfig.from_pretrained(tmp_path).get_text_config()
        tensors = transformers.AutoModel.from_config(text).state_dict()
    assert plan["checkpoint_bytes"] == 2 * sum(each.numel() for each in tensors.values())
    assert plan["fits"] and plan["checkpoint_bytes"] / 2**30 == pytest.approx(checkpoint_gib, rel=0.01)
    assert plan["short_kv_tokens"] >= 10 * text.sliding_window, "too few sequences could run at once"


@pytest.mark.full
@pytest.mark.parametrize(
    "model",
    ["google--gemma-3-1b-it", "google--gemma-3-27b-it", "google--gemma-4-26B-A4B", "nvidia--Gemma-4-31B-IT-NVFP4"],
)
def test_a_published_config_with_smaller_counts_matches_transformers_beyond_its_window(tmp_path, model):
    """Splitfire reads the config as it is published, without the defaults that `transformers` adds as it saves."""
    config = published(model)
    config = config.get("text_config", config) | {"max_position_embeddings": 2048}
    kinds = {"layer_types": config["layer_types"][:6]} if "layer_types" in config else {}
    config |= kinds | {"num_hidden_layers": 6, "vocab_size": 211, "hidden_size": 64, "intermediate_size": 96}
    counts = ("num_attention_heads", "num_key_value_heads", "num_global_key_value_heads", "num_experts")
    config |= {name: -(-config[name] // 4) for name in counts if config.get(name)}
    torch.manual_seed(0)
    random = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.from_pretrained(written(tmp_path, config)), dtype=torch.float32
    )
    distribution = gemma3.distribution if config["model_type"] == "gemma3_text" else gemma4.distribution
    for name, tensor in random.state_dict().items():
        tensor.normal_(*(distribution(name) or (float("norm" in name), 0.15)))
    random.save_pretrained(tmp_path)

    settings = {"weight_cache_bytes": 0, "kv_cache_bytes": 1 << 28, "kernels": KernelChoice.REFERENCE}
    rig = Rig(runner=load_runner(WorkerConfig(str(written(tmp_path, config)), **settings), DECODE.step_tokens))
    prompt = random_tokens(config["sliding_window"] + 50)
    rig.run(make_job(1, prompt, 30, sampling=SamplingParams(temperature=1, seed=1, logprobs=1)))
    ours = [update.logprobs.logprob for update in rig.updates[1] if isinstance(update, Token)]
    table = oracle_logprobs(tmp_path, prompt + rig.tokens(1))[len(prompt) - 1 : -1]
    np.testing.assert_allclose(ours, table[range(30), rig.tokens(1)], atol=2e-3)


@pytest.mark.parametrize(
    ("config", "changes", "cause"),
    [
        (GEMMA3, {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        (GEMMA3, {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        (GEMMA3, {"hidden_activation": "gelu"}, "hidden_activation"),
        (GEMMA3, {"num_kv_shared_layers": 2}, "num_kv_shared_layers"),
        (GEMMA3, {"rope_parameters": {"rope_theta": 1e4}}, "'rope_theta' is not supported"),
        (GEMMA3, {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "'dynamic' is not supported"),
        (GEMMA3, {"model_type": "gemma3n_text"}, "'gemma3n_text' is not supported"),
        (E2B, {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        (E2B, {"query_pre_attn_scalar": 256}, "query_pre_attn_scalar"),
        (E2B, {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "rope_scaling"),
        (E2B, {"rope_parameters": {"full_attention": {"rope_type": "proportional", "beta": 2}}}, "'beta'"),
        (E2B, {"rope_parameters": {"sliding_attention": {"rope_theta": 1e4}}}, "full_attention is missing"),
        (E2B, {"num_kv_shared_layers": 32}, "no earlier layer has KV of the kind that layer 4 reads"),
        (E2B, {"num_kv_shared_layers": 35}, "no earlier layer has KV of the kind that layer 0 reads"),
        (E2B, {"num_hidden_layers": 34}, "must end with full_attention"),
        (E2B, {"per_layer_config": {"04": {"sliding_window": 8}}}, "'sliding_window' is not supported"),
        (E2B, {"per_layer_config": {"35": {"head_dim": 8}}}, "'35' is not the number of a layer"),
        (E2B, {"vocab_size_per_layer_input": 1000}, "vocab_size_per_layer_input"),
        (E2B, {"model_type": "gemma4_unified_text", "enable_moe_block": True}, "enable_moe_block"),
    ],
)
def test_a_setting_that_would_be_dropped_is_refused_by_name(tmp_path, config, changes, cause):
    read_spec(written(tmp_path, config))
    with pytest.raises(CheckpointError, match=cause):
        read_spec(written(tmp_path, config | changes))


def test_layers_that_share_kv_have_no_pages_and_stay_in_the_stage_of_their_sources(tmp_path):
    spec = read_spec(written(tmp_path, E2B))
    assert [layer.mixer.cache_source for layer in spec.layers] == [None] * 15 + [13, 13, 13, 13, 14] * 4
    assert sorted(layer for group in cache_groups(spec) for layer in group.layers) == list(range(15))
    for pp in (2, 3, 14):
        assert cut_model(spec, ParallelLayout(1, pp))[-1].layers.start <= 13
    with pytest.raises(ConfigError, match=r"layers that share KV must be in one stage.* PP 1 to 14$"):
        cut_model(spec, ParallelLayout(1, 15))


def test_every_possible_stage_and_uneven_ranks_change_no_bit(saved):
    run = partial(open_sharded, saved("gemma4-e"), partial(native, threads=1))
    whole = logits_in_chunks(run(), TOKENS, [70])
    for layout in ({"pp": 5}, {"tp": 3, "pp": 3}):
        np.testing.assert_array_equal(logits_in_chunks(run(**layout), TOKENS, [37, 1, 1]), whole)


def test_only_the_rows_that_need_logits_go_through_the_layers_that_share_kv(saved):
    rows = []

    class Counting(ReferenceKernels):
        def attend(self, cache, layer, queries, *others):
            rows.append(int(queries.row_set.count[0]))
            super().attend(cache, layer, queries, *others)

    runs = [(TOKENS, 0, 60, [0, 1])]
    open_whole(saved("gemma4-e"), Counting(1)).run(runs, output_rows=[7, 59])
    assert rows == [60] * 5 + [2] * 5
    rank = open_whole(saved("gemma4-e"), native())
    np.testing.assert_array_equal(rank.run(runs, output_rows=[7, 59]), rank.run(runs)[[7, 59]])


def test_the_per_layer_embeddings_are_not_read_once_for_each_layer(saved, monkeypatch):
    read_block, passes = Checkpoint.read_block, []

    def counting(self, name, rows, columns):
        passes.append(name.endswith("embed_tokens_per_layer.weight"))
        return read_block(self, name, rows, columns)

    monkeypatch.setattr(Checkpoint, "read_block", counting)
    monkeypatch.setattr("splitfire.loading.threads.MAX_THREADS", 1)
    open_whole(saved("gemma4-e"), native())
    assert sum(passes) == 2


@pytest.mark.parametrize(
    ("name", "tensor", "is_added"),
    [
        ("gemma4-e", "model.layers.7.layer_scalar", False),
        ("gemma4-e", "model.layers.5.self_attn.k_proj.weight", False),
        ("gemma4-e", "model.embed_tokens_per_layer.weight", False),
        ("gemma4", "model.layers.5.self_attn.v_proj.weight", True),
        ("gemma4", "model.layers.0.router.scale", True),
    ],
)
def test_a_missing_or_unexpected_tensor_is_named(saved, tmp_path, name, tensor, is_added):
    tensors = load_file(saved(name) / "model.safetensors")
    assert (tensors.pop(tensor, None) is None) == is_added
    save_file(
        tensors | ({tensor: torch.ones(1)} if is_added else {}), edited(saved(name), tmp_path) / "model.safetensors"
    )
    with pytest.raises(CheckpointError, match=f"has {'the' if is_added else 'no'} tensor {tensor}"):
        open_whole(tmp_path, native())
