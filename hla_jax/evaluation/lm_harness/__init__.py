"""Connects a model to lm-evaluation-harness. Importing these modules needs the `eval` extra."""
