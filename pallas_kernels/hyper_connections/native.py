"""Calls into native.cc."""

from jaxtyping import Array

from pallas_kernels.cpu.library import Library, as_float32, as_stored, floats
from pallas_kernels.hyper_connections.reference import Mixing


def read_streams(
    library: Library, streams: Array, logits: Array, scales: Array, bias: Array, **options: float
) -> tuple[Array, Mixing]:
    tokens, count, width = streams.shape
    results = floats(tokens, width), floats(tokens, count), floats(tokens, count, count)
    arguments = streams, logits, *as_stored(scales, bias)
    x, *mixing = library.call("read_streams", results, *arguments, aliases=None, **options)
    return x, Mixing(*mixing)


def write_streams(library: Library, streams: Array, out: Array, mixing: Mixing) -> Array:
    arguments = streams, *as_float32(*mixing), *as_stored(out)
    return library.call("write_streams", floats(*streams.shape), *arguments, aliases={0: 0})
