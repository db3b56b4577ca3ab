"""The residual stream, which every sublayer reads from and adds to."""

from typing import NamedTuple

from jaxtyping import Array, Float32


class ResidualStream(NamedTuple):
    sums: Float32[Array, "..."]
    """`[sums, tokens, width]`, or with hyper-connections `[tokens, streams, width]`."""
    depth: Array | int
    """How many sublayers have written to it. It may be traced, so that equal layers share a program."""
