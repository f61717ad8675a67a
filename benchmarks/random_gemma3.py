"""Writes a Gemma 3 with random weights to the folder that is named, for timing against other servers.

It has the shape of Gemma 3 1B, and the tokeniser of SmolLM2, filled up to Gemma's vocabulary.
"""

import json
import shutil
import sys
from pathlib import Path

import torch
import transformers

from splitfire.loading.source import resolve_model
from support.stack import MODEL

SETTINGS = {
    "vocab_size": 262_144, "hidden_size": 1152, "num_hidden_layers": 26, "intermediate_size": 6912,
    "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256, "query_pre_attn_scalar": 256,
    "sliding_window": 512, "max_position_embeddings": 32_768, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip


def write_tokenizer(folder):
    """llama.cpp's converter drops the embedding's rows that have no token, so each gets a word that no merge makes."""
    source = resolve_model(MODEL, weights=False)
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {f"Ġw{token_id}": token_id for token_id in range(len(vocabulary), SETTINGS["vocab_size"])}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    shutil.copyfile(source / "tokenizer_config.json", folder / "tokenizer_config.json")


def main():
    folder = Path(sys.argv[1])
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("gemma3_text", **SETTINGS)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    write_tokenizer(folder)


if __name__ == "__main__":
    main()
