"""Small configs of model families, one module for each group of them. `support.models` collects every module here.

A module may define:
- `CONFIGS`, `WRAPPED` and `QUANTISED`, in the form of the tables in `support.models`;
- `TEXT_CONFIGS`, like `CONFIGS`, for text models that `transformers` builds only inside a wrapper;
- `QUICK`, those of its names that the default tier runs. The full tier runs all;
- `distribution(tensor_name)`, the mean and the standard deviation of a random tensor, or None for the usual ones;
- `quantise(folder, config, modules)`, in place of the one in `support.quantised`;
- `publish(name, folder)`, which rewrites what `transformers` saved into the form that is really published.
"""

COMMON = {"vocab_size": 211, "hidden_size": 72, "num_hidden_layers": 2, "max_position_embeddings": 1024}
LLAMA = COMMON | {"intermediate_size": 100, "num_attention_heads": 6, "num_key_value_heads": 2}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {"vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}}
BLOCK_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
