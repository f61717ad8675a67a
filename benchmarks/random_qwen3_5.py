"""Writes a Qwen3.5 with random weights to the folder that is named, for timing against other servers.

It has the layers of Qwen3.5-0.8B and the tokeniser of SmolLM2.
"""

import shutil
import sys
from pathlib import Path

import torch
import transformers

from splitfire.loading.source import resolve_model
from support.stack import MODEL

SETTINGS = {
    "vocab_size": 49_152, "hidden_size": 1024, "num_hidden_layers": 24, "intermediate_size": 3584,
    "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256,
    "linear_num_key_heads": 16, "linear_num_value_heads": 16, "max_position_embeddings": 8192,
    "rope_parameters": {
        "rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10], "mrope_interleaved": True,
    },
    "tie_word_embeddings": True, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip


def main():
    folder = Path(sys.argv[1])
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("qwen3_5_text", **SETTINGS)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(resolve_model(MODEL) / name, folder / name)


if __name__ == "__main__":
    main()
