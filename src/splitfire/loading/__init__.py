"""Loads a model's weights: the hub, checkpoints and the weight cache."""
