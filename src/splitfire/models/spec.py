"""A model's arithmetic, in the same terms for every family."""

from dataclasses import dataclass, field

from splitfire.kv.keys import digest
from splitfire.models.config_text import added, record
from splitfire.models.layers.base import FeedForward, Mixer
from splitfire.models.rope import Rope
from splitfire.models.tensor_names import TensorNames


@dataclass(frozen=True)
class LayerSpec:
    """One decoder layer: a norm and a mixer, then a norm and an MLP."""

    mixer: Mixer
    mlp: FeedForward

    def config_text(self) -> str:
        return record("LayerSpec", attention=self.mixer, mlp=self.mlp)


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
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # of what each block adds
    logit_scale: float = 1.0
    norm_offset: float = 0.0  # 1 where RMS norms multiply by 1 + weight
    names: TensorNames = field(default_factory=TensorNames)  # left out of the digest, since it changes no arithmetic

    @property
    def dtype(self) -> str:
        """The type that config.json declares, as safetensors spells it."""
        return self.names.dtype

    def digest(self) -> str:
        """Returns the config digest, which the key of every KV block covers."""
        text = record(
            "ModelSpec",
            family=self.family,
            vocab_size=self.vocab_size,
            hidden=self.hidden,
            max_positions=self.max_positions,
            norm_eps=self.norm_eps,
            tied_head=self.tied_head,
            rope=self.rope,
            layers=self.layers,
            draft_layers=self.draft_layers,
            column_unit=32,  # a constant of the stored format
            embedding_scale=self.embedding_scale,
            residual_scale=self.residual_scale,
            logit_scale=self.logit_scale,
            **added(norm_offset=self.norm_offset),
        )
        return digest(text.encode()).hex()
