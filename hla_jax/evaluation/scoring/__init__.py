"""Decides whether a reply is right, and sums up the samples of a question."""
