"""The interface of a back end's sampler."""

from typing import Protocol


class Sampler(Protocol):
    """Picks tokens from logits."""
