"""A bounded load on a local server, and the verdict on it. It needs the `serve` extra."""
