"""A bounded load test of a local server. It needs the `serve` extra."""
