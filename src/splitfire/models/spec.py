"""A model's arithmetic, in the same terms for every family."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

from splitfire.kv.keys import digest
from splitfire.kv.spec import Window
from splitfire.models.tensor_names import Layout


@dataclass(frozen=True)
class LinearScaling:
    factor: float


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_positions: int


@dataclass(frozen=True)
class YarnScaling:
    factor: float
    beta_fast: float
    beta_slow: float
    original_positions: int
    truncate: bool
    amplitude: float  # multiplies the cosines and the sines


@dataclass(frozen=True)
class Rope:
    width: int
    theta: float
    interleaved: bool  # pairs are neighbours, rather than half a head apart
    scaling: LinearScaling | Llama3Scaling | YarnScaling | None


@dataclass(frozen=True)
class QueryTemperature:
    """Queries grow by `1 + scale * log(1 + floor((position + 1) / interval))`."""

    interval: int
    scale: float


@dataclass(frozen=True)
class GroupedAttention:
    heads: int
    kv_heads: int
    head_width: int
    bias: bool  # of the queries, keys and values
    rope: bool = True
    qk_norm: bool = False  # without a weight, after RoPE
    window: Window | None = None
    temperature: QueryTemperature | None = None
    out_bias: bool = False
    head_norms: bool = False  # of queries and of keys, each with a weight, before RoPE
    scale: float | None = None  # of the scores, if not 1 / sqrt(head_width)


@dataclass(frozen=True)
class LatentAttention:
    heads: int
    query_rank: int | None
    kv_rank: int
    plain_width: int
    rope_width: int
    value_width: int
    scale: float
    norm_eps: float
    kv_heads: ClassVar[int] = 1
    window: ClassVar[Window | None] = None


@dataclass(frozen=True)
class DenseMlp:
    width: int
    bias: bool = False


@dataclass(frozen=True)
class Routing:
    """The choice is among the `top_groups` groups whose best two scores add up highest."""

    experts: int
    top_k: int
    groups: int = 1
    top_groups: int = 1
    biased: bool = False  # a learned bias affects the choice, but not the weights
    normalise: bool = False
    scale: float = 1.0
    softmax: bool = False  # scores are a softmax over all experts, rather than sigmoids


@dataclass(frozen=True)
class ExpertMlp:
    routing: Routing
    width: int
    shared: DenseMlp | None
    weighs_input: bool  # the score scales an expert's input, rather than its output


@dataclass(frozen=True)
class Quantisation:
    """A weight is its stored value times a scale, which a block of `group_rows` by `group_inputs` weights share."""

    kind: Literal["int4", "fp8"]
    group_inputs: int  # a multiple of 32, or at least all of the inputs
    group_rows: int = 1  # 1, or a multiple of 16
    scale_bits: int = 32  # 16: the scales are bf16


@dataclass(frozen=True)
class LayerSpec:
    attention: GroupedAttention | LatentAttention
    mlp: DenseMlp | ExpertMlp


@dataclass(frozen=True)
class ModelSpec:
    family: str
    vocab_size: int
    hidden: int
    max_positions: int
    norm_eps: float
    tied_head: bool
    rope: Rope
    layers: tuple[LayerSpec, ...]
    draft_layers: int  # for multi-token prediction: stored after the others, and not used
    column_unit: int = 32  # ranks split an MLP at multiples of this
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # of what each block adds
    logit_scale: float = 1.0
    layout: Layout = field(default_factory=Layout)  # left out of the digest

    @property
    def dtype(self) -> str:
        """What config.json declares, as safetensors spells it."""
        return self.layout.dtype

    def digest(self) -> str:
        """The config digest, which the key of every KV block covers."""
        from splitfire.models.config_text import config_text  # which imports this module

        return digest(config_text(self).encode()).hex()
