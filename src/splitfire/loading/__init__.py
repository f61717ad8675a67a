"""The hub, checkpoints and the weight cache."""
