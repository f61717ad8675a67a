"""Tiny random checkpoints that `transformers` saves, and a way to run plans on them."""

import numpy as np
import torch
import transformers

from splitfire.engine.runner import Runner
from splitfire.kernels.batch import Batch
from splitfire.scheduling.plan import StepPlan
from splitfire.spec.families import read_spec
from splitfire.spec.keys import blocks_for
from splitfire.weights.checkpoint import open_checkpoint
from splitfire.weights.loader import load_weights, match_weights

COMMON = {"vocab_size": 211, "hidden_size": 72, "num_hidden_layers": 2, "max_position_embeddings": 1024}
LLAMA = COMMON | {"intermediate_size": 100, "num_attention_heads": 6, "num_key_value_heads": 2}
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "rope_theta": 5e4, "factor": 16.0, "original_max_position_embeddings": 64}
DEEPSEEK = COMMON | {
    "num_hidden_layers": 3, "first_k_dense_replace": 1, "intermediate_size": 100, "moe_intermediate_size": 24,
    "num_attention_heads": 4, "num_key_value_heads": 4, "kv_lora_rank": 40, "q_lora_rank": 24,
    "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 12,
    "n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2,
}  # fmt: skip
CONFIGS = {
    "llama": ("llama", LLAMA),
    "llama3": (
        "llama",
        LLAMA | {
            "head_dim": 64, "tie_word_embeddings": True,
            "rope_parameters": LLAMA3_ROPE | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
        },
    ),
    "llama-biased": (
        "llama",
        LLAMA | {
            "attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6,
            "rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0},
        },
    ),
    "llama-yarn": ("llama", LLAMA | {"head_dim": 80, "num_key_value_heads": 1, "rope_parameters": YARN}),
    "llama4": (
        "llama4_text",
        LLAMA | {
            "num_hidden_layers": 4, "head_dim": 16, "intermediate_size": 40, "intermediate_size_mlp": 100,
            "num_local_experts": 4, "interleave_moe_layer_step": 2, "attention_chunk_size": 48, "floor_scale": 16,
            "rope_parameters": LLAMA3_ROPE | {"low_freq_factor": 1.0, "high_freq_factor": 1.0},
        },
    ),
    "deepseek": ("deepseek_v3", DEEPSEEK | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}),
    "deepseek-plain": (
        "deepseek_v3",
        DEEPSEEK | {"q_lora_rank": None, "n_group": 1, "topk_group": 1, "rope_interleave": False},
    ),
}  # fmt: skip


def save_random_model(name, folder, dtype=torch.float32, **saving):
    """Weights large enough that attention is sharp and every term matters."""
    family, settings = CONFIGS[name]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **settings))
    for tensor_name, tensor in model.state_dict().items():
        tensor.normal_(1.0 if "norm" in tensor_name else 0.0, 0.15)
    model.to(dtype).save_pretrained(folder, **saving)
    return folder


def oracle_logprobs(folder, token_ids, dtype=torch.float32):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    with torch.no_grad():
        return model(torch.tensor([token_ids])).logits[0].float().log_softmax(-1).numpy()


def open_runner(folder, kernels, max_tokens=256, pages=64):
    spec, checkpoint = read_spec(folder), open_checkpoint(folder)
    wanted = match_weights(checkpoint, spec)
    batch = Batch(max_tokens, max_tokens, 16, blocks_for(spec.max_positions))
    return Runner(spec, kernels, load_weights(checkpoint, wanted, kernels, 0), batch, spec.max_positions, pages)


def plan_of(*runs):
    """Each run is (all of a sequence's tokens, start, length, its pages). Every token gets logits."""
    plan = StepPlan()
    for token_ids, start, length, pages in runs:
        plan.token_ids.extend(token_ids[start : start + length])
        plan.starts.append(start)
        plan.lengths.append(length)
        plan.page_ids.extend(pages)
        plan.page_counts.append(len(pages))
    plan.output_rows.extend(range(len(plan.token_ids)))
    return plan


def logits_in_chunks(runner, token_ids, chunks):
    """Chunk sizes repeat until the tokens run out. The pages are out of order."""
    pages, start, rows = list(range(blocks_for(len(token_ids))))[::-1], 0, []
    while start < len(token_ids):
        length = min(chunks[len(rows) % len(chunks)], len(token_ids) - start)
        rows.append(runner.logits(plan_of((token_ids, start, length, pages))))
        start += length
    return np.concatenate(rows)


def log_softmax(logits):
    return torch.from_numpy(logits).log_softmax(-1).numpy()


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(COMMON["vocab_size"], size=count).tolist()
