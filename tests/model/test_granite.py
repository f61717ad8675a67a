"""The real Granite-MoE checkpoint, against `transformers`."""

import json

import numpy as np
import tokenizers
import torch

from splitfire.loading.source import resolve_model
from support.cluster import FULL
from support.models import log_softmax, oracle_logprobs
from support.native import native
from support.shards import logits_in_chunks, open_sharded

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
SHARDED = {"tp": 2, "pp": 2, "expert_parallel": True}
TEXT = (
    "The lighthouse keeper counted the ships that passed each night, and wrote their names in a green book. "
    "One winter a storm took the roof off, and he carried the book down two hundred steps to keep it dry."
)


def first_layers(count, folder):
    """The others are declared to be for multi-token prediction, so that they are skipped."""
    whole = resolve_model(MODEL)
    for path in whole.iterdir():
        if path.name != "config.json":
            (folder / path.name).symlink_to(path)
    config = json.loads((whole / "config.json").read_text())
    config |= {"num_hidden_layers": count, "num_nextn_predict_layers": config["num_hidden_layers"] - count}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_no_further_from_fp32_than_transformers_in_bf16(tmp_path):
    folder = resolve_model(MODEL) if FULL else first_layers(2, tmp_path)
    tokens = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids
    truth = oracle_logprobs(folder, tokens)
    allowed = np.abs(oracle_logprobs(folder, tokens, torch.bfloat16) - truth).mean()
    for shape in ({}, SHARDED):
        ours = log_softmax(logits_in_chunks(open_sharded(folder, lambda: native(threads=1), **shape), tokens, [33, 1]))
        distance = np.abs(ours - truth).mean()
        print(f"{len(tokens)} tokens at {shape}: {distance:.5f} from fp32, and transformers in bf16 {allowed:.5f}")
        assert distance <= allowed
