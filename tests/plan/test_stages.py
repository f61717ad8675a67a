from itertools import combinations, pairwise

import pytest

from splitfire.config import ParallelLayout
from splitfire.errors import ConfigError
from splitfire.kernels.formats import Storage
from splitfire.models.families import read_spec
from splitfire.models.shard import list_weights
from splitfire.planning.memory import weight_bytes
from splitfire.planning.stages import cut_model, model_costs
from support.published import KIMI, SCOUT, write_config

LLAMA = {
    "model_type": "llama",
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 9,
    "num_attention_heads": 8,
    "max_position_embeddings": 64,
}
INT4 = KIMI["text_config"]["quantization_config"] | {"ignore": ["lm_head"]}


@pytest.fixture
def spec_of(tmp_path):
    return lambda config, **changes: read_spec(write_config(tmp_path, config, **changes))


def depths(spec, pp):
    return [len(shard.layers) for shard in cut_model(spec, ParallelLayout(1, pp))]


def test_the_head_takes_the_time_of_layers_and_the_embedding_none(model_folder):
    assert depths(read_spec(model_folder), 2) == [19, 11]  # the head is as large as 8 layers


def test_quantised_layers_are_cheaper_beside_the_head(spec_of):
    assert depths(spec_of(LLAMA, vocab_size=2560), 2) == [5, 4]  # the head is as large as one layer
    assert depths(spec_of(LLAMA, vocab_size=2560, quantization_config=INT4), 2) == [6, 3]


def test_dense_layers_are_cheap_beside_those_with_experts(spec_of):
    assert depths(spec_of(KIMI), 4) == [16, 15, 15, 15]
    assert depths(spec_of(KIMI, first_k_dense_replace=21), 2) == [40, 21]  # 21 dense ones count as 3


def test_at_equal_times_the_stage_with_the_embedding_gets_fewer_layers(spec_of):
    assert depths(spec_of(LLAMA, vocab_size=64), 2) == [5, 4]
    assert depths(spec_of(LLAMA, vocab_size=2560, num_hidden_layers=10), 3) == [3, 4, 3]


@pytest.mark.parametrize("pp", [2, 3, 4, 9])
@pytest.mark.parametrize(
    ("config", "changes"),
    [
        (LLAMA, {"vocab_size": 9000}),
        (LLAMA, {"vocab_size": 4000, "tie_word_embeddings": True}),
        (KIMI, {"num_hidden_layers": 12, "first_k_dense_replace": 3}),
        (SCOUT, {"num_hidden_layers": 11, "interleave_moe_layer_step": 2}),
    ],
)
def test_no_other_cut_is_better(spec_of, config, changes, pp):
    spec = spec_of(config, **changes)
    costs, depth, shards = model_costs(spec), len(spec.layers), cut_model(spec, ParallelLayout(1, pp))
    assert [layer for shard in shards for layer in shard.layers] == list(range(depth))
    cuts = [list(pairwise((0, *inner, depth))) for inner in combinations(range(1, depth), pp - 1)]
    outcomes = [(max(costs.time(*each) for each in cut), max(costs.memory(*each) for each in cut)) for cut in cuts]
    limit = 1.02 * min(outcomes)[0]
    assert max(costs.time(shard.layers.start, shard.layers.stop) for shard in shards) <= limit
    fullest = max(weight_bytes(list_weights(shard), Storage()) for shard in shards)
    assert fullest == pytest.approx(min(memory for time, memory in outcomes if time <= limit), rel=1e-3)


@pytest.mark.parametrize(
    ("config", "changes", "layout", "cause", "choices"),
    [
        (LLAMA, {}, ParallelLayout(9), "attention head, and it has 8", "TP 1 to 8, each with PP 1 to 9"),
        (LLAMA, {}, ParallelLayout(10**9), "attention head", "TP 1 to 8"),
        (LLAMA, {}, ParallelLayout(2, 10), "a layer, and it has 9", "PP 1 to 9"),
        (LLAMA, {}, ParallelLayout(2, 1, True), "no experts", "TP 1 to 8"),
        (LLAMA, {"vocab_size": 70}, ParallelLayout(4), "vocabulary of 70", "TP 1 to 3,"),
        (LLAMA, {"intermediate_size": 64}, ParallelLayout(3), "32 columns of an MLP", "TP 1 to 2,"),
        (
            SCOUT,
            {},
            ParallelLayout(20, 1, True),
            "an expert, and it has 16",
            "40 (with --enable-expert-parallel, 1 to 16)",
        ),
        (
            KIMI,
            {"moe_intermediate_size": 64, "n_shared_experts": 2},
            ParallelLayout(3),
            "an expert,",
            "parallel, 1 to 4)",
        ),
    ],
)
def test_an_impossible_layout_is_refused_with_those_that_work(spec_of, config, changes, layout, cause, choices):
    with pytest.raises(ConfigError) as refusal:
        cut_model(spec_of(config, **changes), layout)
    assert cause in str(refusal.value)
    assert choices in str(refusal.value)
