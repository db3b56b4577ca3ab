"""Benchmarks: speed beside peers, and the cost of starting."""
