"""SmolLM2's tokeniser on weights that cost next to nothing, for when only the serving around a model matters."""

import json
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

from splitfire.loading.source import resolve_model
from support.checkpoints import bf16, write_safetensors
from support.stack import MODEL

WIDTH, LAYERS = 64, 2
_MATRICES = [*(f"self_attn.{name}" for name in "qkvo"), *(f"mlp.{name}" for name in ("gate", "up", "down"))]


@contextmanager
def tiny_model(heads=1):
    """Its folder. A token's KV takes 512 bytes."""
    source = resolve_model(MODEL, weights=False)
    config = json.loads((source / "config.json").read_text())
    config |= {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": LAYERS}
    config |= {"num_attention_heads": heads, "num_key_value_heads": heads}
    shapes = {"embed_tokens": (config["vocab_size"], WIDTH), "norm": (WIDTH,)}
    for layer in range(LAYERS):
        shapes |= {f"layers.{layer}.{name}_proj": (WIDTH, WIDTH) for name in _MATRICES}
        shapes |= {f"layers.{layer}.{name}_layernorm": (WIDTH,) for name in ("input", "post_attention")}
    with tempfile.TemporaryDirectory(prefix="splitfire-tiny-") as temporary:
        folder = Path(temporary)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(source / name, folder / name)
        (folder / "config.json").write_text(json.dumps(config))
        tensors = {f"model.{name}.weight": bf16(shape, seed) for seed, (name, shape) in enumerate(shapes.items())}
        write_safetensors(folder / "model.safetensors", tensors)
        yield folder
