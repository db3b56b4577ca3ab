"""Runs requests: the scheduler chooses each step's tokens, and the runner computes them."""
