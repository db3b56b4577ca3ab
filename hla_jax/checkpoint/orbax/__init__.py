"""Stores the released tensors in many small Orbax checkpoints, or pieces. See docs/checkpoints.md."""
