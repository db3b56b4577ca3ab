"""Finds, checks, reads and writes checkpoints in their released layout."""
