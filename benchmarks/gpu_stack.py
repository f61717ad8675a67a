"""The whole stack on a GPU, with random weights of Llama-3-8B's shapes: `write FOLDER`, then `measure FOLDER`."""

import json
import math
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import numpy as np
import tokenizers
from measure import print_table
from ml_dtypes import bfloat16
from streams import arrivals

from splitfire.models.families import read_spec
from splitfire.models.shard import Shard, list_weights
from support.checkpoints import write_safetensors
from support.stack import serve

LLAMA_3_8B = {
    "model_type": "llama", "dtype": "bfloat16", "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336,
    "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192,
    "rope_theta": 5e5, "rms_norm_eps": 1e-5, "tie_word_embeddings": False,
}  # fmt: skip
TINY = LLAMA_3_8B | {
    "vocab_size": 128, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2,
    "num_key_value_heads": 1,
}  # fmt: skip
POOL_VALUES = 4_000_037  # a prime, so that no two rows are alike


def write(folder, config):
    """A file for each tensor, cut from one pool of random numbers, since drawing eight billion would take minutes."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    words = {f"w{token_id}": token_id for token_id in range(config["vocab_size"])}
    tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0")).save(str(folder / "tokenizer.json"))
    pool = (0.02 * np.random.default_rng(0).standard_normal(POOL_VALUES, np.float32)).astype(bfloat16)
    shapes = {
        each.tensor: each.shape for weight in list_weights(Shard.whole(read_spec(folder))) for each in weight.slices
    }
    files = {name: f"model-{index:05}.safetensors" for index, name in enumerate(shapes)}
    for index, (name, shape) in enumerate(shapes.items()):
        values = (
            np.resize(np.roll(pool, 1009 * index), math.prod(shape)) if len(shape) > 1 else np.ones(shape, bfloat16)
        )
        write_safetensors(folder / files[name], {name: ("BF16", shape, values.tobytes())})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def measure(folder, tiny):
    short, long, reply, crowds = (4, 8, 3, (2,)) if tiny else (128, 2048, 128, (16, 128))
    flags = [
        "--kernels=triton",
        f"--device={'cpu' if tiny else 'cuda'}",
        "--prefill-workers=0",
        "--weight-cache-size=0",
    ]
    token_ids, started_s = range(read_spec(folder).vocab_size), time.perf_counter()
    with serve(*flags, *["--kv-cache-memory=1MiB"] * tiny, model=folder) as stack:
        yield "Start, with no weight cache", f"{time.perf_counter() - started_s:.0f} s"
        decode = stack.service("decode")
        yield "Weights and KV pool", f"{decode['weight_bytes'] / 2**30:.1f} and {decode['kv_bytes'] / 2**30:.1f} GiB"

        def request(prompt_tokens, completion_tokens):
            """When it was sent, and when each token came."""
            return [time.perf_counter(), *arrivals(stack, prompt_tokens, completion_tokens, token_ids)]

        request(short, 2)
        for tokens in (short, long):
            waits_s = [times[1] - times[0] for times in (request(tokens, 1) for _ in range(1 if tiny else 5))]
            yield f"First token, prompt of {tokens}", f"{1000 * statistics.median(waits_s):.0f} ms"
        for streams in (1, *crowds):
            with ThreadPoolExecutor(streams) as threads:
                all_times = list(threads.map(request, [short] * streams, [reply] * streams))
            span_s = max(times[-1] for times in all_times) - min(times[0] for times in all_times)
            gaps_ms = [1000 * (later - earlier) for times in all_times for earlier, later in pairwise(times[1:])]
            median, slow = np.percentile(gaps_ms, (50, 99))
            yield (
                f"{streams} x {short} tokens in, {reply} out",
                f"{streams * reply / span_s:.0f} tokens/s; gaps {median:.1f} ms, p99 {slow:.1f} ms",
            )


def main():
    action, folder, tiny = sys.argv[1], Path(sys.argv[2]), "--tiny" in sys.argv
    if action == "write":
        write(folder, TINY if tiny else LLAMA_3_8B)
        return
    rows = []
    try:
        for row in measure(folder, tiny):
            rows.append(row)
    finally:
        print_table(["Measure", "Result"], rows)


if __name__ == "__main__":
    main()
