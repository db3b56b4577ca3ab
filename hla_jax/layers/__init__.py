"""Flax NNX modules. They know nothing of families, checkpoints or the engine."""
