"""The settings of rotary position embeddings (RoPE)."""

from dataclasses import dataclass

from splitfire.models.config_text import record


@dataclass(frozen=True)
class LinearScaling:
    factor: float

    def config_text(self) -> str:
        return record("LinearScaling", factor=self.factor)


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_positions: int

    def config_text(self) -> str:
        return record(
            "Llama3Scaling",
            factor=self.factor,
            low_freq_factor=self.low_freq_factor,
            high_freq_factor=self.high_freq_factor,
            original_positions=self.original_positions,
        )


@dataclass(frozen=True)
class YarnScaling:
    factor: float
    beta_fast: float
    beta_slow: float
    original_positions: int
    truncate: bool
    amplitude: float  # multiplies the cosines and the sines

    def config_text(self) -> str:
        return record(
            "YarnScaling",
            factor=self.factor,
            beta_fast=self.beta_fast,
            beta_slow=self.beta_slow,
            original_positions=self.original_positions,
            truncate=self.truncate,
            amplitude=self.amplitude,
        )


@dataclass(frozen=True)
class PairScaling:
    """Divides each pair's frequency by its own factor. This is how a GGUF stores Llama 3's scaling."""

    factors: tuple[float, ...]

    def config_text(self) -> str:
        return record("PairScaling", factors=self.factors)


@dataclass(frozen=True)
class ProportionalScaling:
    """Gemma 4's: only the first `pairs` turn, at the frequencies that they have in RoPE over the whole head."""

    pairs: int
    factor: float

    def config_text(self) -> str:
        return record("ProportionalScaling", pairs=self.pairs, factor=self.factor)


Scaling = LinearScaling | Llama3Scaling | YarnScaling | PairScaling | ProportionalScaling


@dataclass(frozen=True)
class Rope:
    dim: int  # the leading columns of a head that are rotated: fewer than all in partial RoPE
    theta: float
    interleaved: bool  # pairs are neighbours, rather than `dim / 2` apart
    scaling: Scaling | None

    def config_text(self) -> str:
        return record("Rope", width=self.dim, theta=self.theta, interleaved=self.interleaved, scaling=self.scaling)
