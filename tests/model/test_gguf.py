"""A GGUF computes what its original does, and what the gguf package reads in its quantised tensors."""

import re

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from splitfire.errors import ConfigError
from splitfire.kernels.formats import Storage
from splitfire.loading.checkpoint import open_checkpoint
from splitfire.loading.matching import match_weights
from splitfire.models.families import read_spec
from splitfire.models.shard import Shard, list_weights
from splitfire.planning.memory import weight_bytes
from support.gguf_files import converted, quantised, tiny_llama, write_gguf
from support.models import random_tokens, save_random_model
from support.native import BEST, open_back_end
from support.shards import logits_in_chunks, open_sharded, open_whole

TOKENS = random_tokens(40)
HYBRID = {"num_hidden_layers": 4, "head_dim": 32, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
# What each tiny model must change, since a GGUF has no place for that setting.
FAMILIES = {
    "llama": {},
    "llama3": {},
    "llama-biased": {},
    "llama-yarn": {},
    "mistral": {"sliding_window": None},
    "qwen2": {"use_sliding_window": False},
    "qwen3": {},
    "qwen3-moe": {"num_hidden_layers": 2, "norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []},
    "granite-moe": {},
    "llama4": {"attention_chunk_size": 8192, "floor_scale": 8192},
    "deepseek": {},
    "qwen3.5": HYBRID | {"linear_num_value_heads": 6},
    "qwen3.5-moe": HYBRID,
    "qwen3-next": HYBRID,
    **{name: {} for name in ("glm4-moe", "glm4-moe-air", "glm4-flash", "mistral3", "mixtral", "granite", "smollm3")},
    **{name: {} for name in ("qwen2.5-vl", "qwen3-vl", "qwen3-vl-moe", "gemma3", "gemma4", "gemma4-moe", "gemma4-e")},
    "gemma3-vision": {"query_pre_attn_scalar": 128},
    "gpt-oss": {"swiglu_limit": 7.0},
}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
WIDE_EXPERTS = WIDE | {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
# A model, and the first pattern that each of its tensors' names matches.
MIXTURES = {
    "Q4_K_M": (
        "qwen2",
        WIDE | {"num_hidden_layers": 2},
        {"attn_v|0.ffn_down|^output": Type.Q6_K, "1.attn_k": Type.F16, "1.ffn_up": Type.Q5_K, "": Type.Q4_K},
    ),
    "permuted": ("llama3", WIDE, {"attn_q": Type.IQ4_XS, "attn_k": Type.Q5_1, "embd": Type.Q8_0, "": Type.IQ4_NL}),
    "experts": ("granite-moe", WIDE, {"gate_inp": None, "down": Type.Q5_0, "exps": Type.Q4_K, "": Type.Q4_1}),
    "latent": (
        "deepseek",
        WIDE_EXPERTS | {"num_key_value_heads": 4, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "v_head_dim": 32},
        {"gate_inp": None, "kv_a": Type.Q8_0, "": Type.Q4_0},
    ),
    "MXFP4": ("gpt-oss", {}, {"gate_inp|bias": None, "exps|0.attn_q": Type.MXFP4, "": Type.Q8_0}),
    "per-layer": (
        "gemma4-e",
        {"intermediate_size": 128},
        {"per_layer_token": Type.Q6_K, "model_proj": Type.BF16, "": Type.Q8_0},
    ),
    "recurrent": (
        "qwen3.5-moe",
        WIDE_EXPERTS | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_value_head_dim": 128},
        {
            "gate_inp|conv": None,
            "0.ssm_out|attn_qkv": Type.Q5_K,
            "1.ssm_out": Type.Q6_K,
            "alpha": Type.BF16,
            "": Type.Q8_0,
        },
    ),
}


def each_of(names, *quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.full) for name in names]


def logits(model, back_end=BEST, chunks=(40,), **layout):
    return logits_in_chunks(open_sharded(model, lambda: open_back_end(back_end, 1), **layout), TOKENS, chunks)


@pytest.mark.parametrize(
    "name",
    each_of(FAMILIES, "llama3", "llama-biased", "granite-moe", "deepseek", "qwen3.5-moe", "mistral3", "gemma4-moe"),
)
def test_each_family_computes_what_its_original_does(name, tmp_path):
    original = save_random_model(name, tmp_path / "original", changes=FAMILIES[name])
    path = write_gguf(tmp_path / "model.gguf", *converted(original))
    # The converter rounds RoPE's factors, and the exponentials of A_log.
    is_exact = name not in ("llama3", "llama4") and not FAMILIES[name].items() >= HYBRID.items()
    np.testing.assert_allclose(logits(path, tp=2), logits(original), rtol=0, atol=0 if is_exact else 0.01)
    assert open_checkpoint(path).digest() != open_checkpoint(original).digest()
    assert (read_spec(path).names.method, read_spec(original).names.method) == ("gguf", None)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "joined", "parts", "axis"),
    [
        ("qwen3.5", "attn_qkv_gate", ("attn_qkv", "attn_gate"), 0),
        ("qwen3.5", "ssm_beta_alpha", ("ssm_beta", "ssm_alpha"), 0),
        ("qwen3-moe", "ffn_gate_up_exps", ("ffn_gate_exps", "ffn_up_exps"), 1),
        ("deepseek", "attn_kv_b", ("attn_k_b", "attn_v_b"), 1),
    ],
)
def test_projections_that_some_converters_join(name, joined, parts, axis, tmp_path):
    metadata, tensors = converted(save_random_model(name, tmp_path / "original", changes=FAMILIES[name]))
    apart = write_gguf(tmp_path / "apart.gguf", metadata, tensors)
    first, second = (tensors.pop(f"blk.1.{part}.weight") for part in parts)
    if joined == "attn_kv_b":
        whole = np.concatenate([first.swapaxes(1, 2), second], axis).reshape(-1, second.shape[-1])
    else:
        whole = np.concatenate([first, second], axis)
    together = write_gguf(tmp_path / "together.gguf", metadata, tensors | {f"blk.1.{joined}.weight": whole})
    np.testing.assert_array_equal(logits(together, tp=2), logits(apart))


@pytest.mark.parametrize("name", each_of(["qwen2", "granite-moe", "deepseek"], "qwen2", "deepseek"))
def test_a_file_of_floats_is_rounded_as_its_original_is(name, tmp_path):
    original = save_random_model(name, tmp_path / "original", changes=FAMILIES[name])
    path = write_gguf(tmp_path / "model.gguf", *converted(original))
    np.testing.assert_array_equal(logits(path, quantisation="int4", tp=2), logits(original, quantisation="int4"))


def test_a_file_of_several_float_types_is_rounded_too(tmp_path):
    metadata, tensors = tiny_llama(width=64, vocab_size=211)
    stored, meant = quantised(tensors, lambda name: Type.F16 if "attn_k" in name else Type.BF16)
    mixed, wide = write_gguf(tmp_path / "a.gguf", metadata, stored), write_gguf(tmp_path / "b.gguf", metadata, meant)
    rounded, exact = logits(mixed, quantisation="int8"), logits(wide)
    assert 0 < np.abs(rounded - exact).mean() < 0.05 * exact.std()
    np.testing.assert_array_equal(logits(mixed, quantisation="int8", tp=2), rounded)


def test_a_quantised_file_is_not_rounded_again_and_is_known_by_its_types(tmp_path):
    metadata, tensors = tiny_llama()
    stored, _ = quantised(tensors, lambda name: Type.Q8_0 if "attn_v" in name else Type.Q4_0)
    path = write_gguf(tmp_path / "model.gguf", metadata, stored)
    assert read_spec(path, "gguf") == read_spec(path)
    with pytest.raises(ConfigError, match="already in Q4_0 and Q8_0"):
        read_spec(path, "int4")
    assert open_whole(path, open_back_end(BEST, 1)).weights.digest.startswith("Q4_0:")


def test_layers_for_multi_token_prediction_are_skipped(tmp_path):
    metadata, tensors = tiny_llama(vocab_size=211)
    plain = write_gguf(tmp_path / "plain.gguf", metadata, tensors)
    metadata |= {"llama.block_count": 2, "llama.nextn_predict_layers": 1}
    tensors["blk.1.nextn.eh_proj.weight"] = np.ones((32, 64), np.float32)
    np.testing.assert_array_equal(logits(write_gguf(tmp_path / "more.gguf", metadata, tensors)), logits(plain))


@pytest.fixture(scope="module", params=each_of(MIXTURES, "Q4_K_M", "MXFP4", "recurrent"))
def mixture(request, tmp_path_factory):
    """A GGUF of several types, and one of the fp32 values that they stand for."""
    folder, (name, changes, types) = tmp_path_factory.mktemp("mixture"), MIXTURES[request.param]
    metadata, tensors = converted(save_random_model(name, folder, changes=FAMILIES[name] | changes))
    stored, meant = quantised(tensors, lambda name: next(kind for each, kind in types.items() if re.search(each, name)))
    return write_gguf(folder / "stored.gguf", metadata, stored), write_gguf(folder / "meant.gguf", metadata, meant)


def test_quantised_tensors_stand_for_what_the_gguf_package_reads(mixture):
    stored, meant = mixture
    np.testing.assert_allclose(logits(stored, "reference"), logits(meant, "reference"), atol=2e-3)
    assert open_checkpoint(stored).digest() != open_checkpoint(meant).digest()


def test_the_native_kernels_give_the_same_bits_in_any_layout(mixture):
    stored, meant = mixture
    whole, exact = logits(stored), logits(meant)
    np.testing.assert_array_equal(logits(stored, chunks=(1, 22), tp=2, pp=2), whole)
    if any(layer.mlp.has_experts for layer in read_spec(stored).layers):
        np.testing.assert_array_equal(logits(stored, tp=2, expert_parallel=True), whole)
    assert np.median(np.abs(whole - exact).mean(1)) < 0.2 * exact.std()  # inputs are rounded to 8 bits


@pytest.mark.full
def test_the_triton_kernels_read_every_mixture(mixture):
    stored, meant = mixture
    ours, exact = (
        logits_in_chunks(open_whole(path, open_back_end(back_end, 1, graphs=False)), TOKENS[:8], [8])
        for path, back_end in ((stored, "triton"), (meant, BEST))
    )
    assert np.median(np.abs(ours - exact).mean(1)) < 0.2 * exact.std()


def test_the_header_alone_tells_the_size_in_memory(mixture):
    shard = Shard.whole(read_spec(mixture[0]))
    matched = match_weights(open_checkpoint(mixture[0]), shard)
    assert weight_bytes(list_weights(shard), Storage()) == weight_bytes(matched, Storage())
    widened = [
        each.name
        for each in matched
        if each.slices[0].gguf_type != "F32"
        and each.dtype == "F32"
        and not (each.gguf_format or each.matrix.quantisation)
    ]
    assert widened in ([], ["1.up"])  # a gated pair of two types
    assert all(each.gguf_format for each in matched if each.name.endswith(".out"))


def test_a_mixture_of_types_takes_within_5_percent_of_its_file(tmp_path):
    metadata, tensors = tiny_llama(width=512)
    stored, _ = quantised(tensors, lambda name: Type.Q6_K if re.search("attn_v|down|embd", name) else Type.Q4_K)
    path = write_gguf(tmp_path / "model.gguf", metadata, stored)
    [[rank]] = open_sharded(path, lambda: open_back_end(BEST, 1)).stages
    formats = {name: each.shape.integers.name for name, each in rank.weights.matrices.items() if "qkv" in name}
    assert formats == {"0.qkv": "Q4_K", "0.qkv+1": "Q6_K"}
    assert rank.weights.size_bytes < 1.05 * path.stat().st_size
