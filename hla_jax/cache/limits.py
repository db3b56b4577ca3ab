"""The bounds of the loop-free backend, whose every step works in proportion to the whole cache."""

CONTEXT_LIMIT = 8192
"""The most tokens in the cache, over all sequences."""
STEP_LIMIT = 256
"""The most tokens in a step. A program's length grows with them, since it has no loops."""
