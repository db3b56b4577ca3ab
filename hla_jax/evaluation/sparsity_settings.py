"""The engine's settings that `sparsity` compares, each with its name."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from hla_jax.engine.options import EngineConfig
from hla_jax.errors import ConfigError, brief, require_integer
from hla_jax.evaluation.reports.sparsity import EXACT

_DEFAULT_BLOCK = 64


def named_settings(
    length: int, cache_dtype: str | None, *choices: Sequence[int]
) -> Iterator[tuple[str, EngineConfig]]:
    for values in choices:
        if isinstance(values, str) or not hasattr(values, "__len__") or len(values) > 100:
            raise ConfigError(f"each choice of settings must be a list of up to 100, not {brief(values)}")
    block_tokens, top_k_blocks, block_outliers, cache_bits, cold_ranks = choices
    for size in block_tokens:
        require_integer("block_tokens", size, 1, 2**16)
    for count in block_outliers:
        require_integer("block_outliers", count, 1, 2**16)
        if not len(top_k_blocks) or all(size % count for size in block_tokens):
            raise ConfigError(f"block_outliers needs top_k_blocks, and block_tokens that {count} divides")
    if cache_dtype is not None and not len(cache_bits):
        raise ConfigError("cache_dtype has no effect without cache_bits")
    room = length + 4 * max([_DEFAULT_BLOCK, *block_tokens])
    exact = EngineConfig(max_sequences=1, device_tokens=room, prefix_cache=False)
    yield EXACT, exact
    for kind, whole in ("block-first", False), ("block attention", True):
        for size in block_tokens:
            for kept in top_k_blocks:
                blocks = {"top_k_blocks": kept, "block_tokens": size, "block_attention": whole}
                yield f"{kind}, {kept} of {size}", dataclasses.replace(exact, **blocks)  # type: ignore[arg-type]
    for size, kept, count in itertools.product(block_tokens, top_k_blocks, block_outliers):
        if size % count == 0:
            options = dataclasses.replace(exact, top_k_blocks=kept, block_tokens=size, block_outliers=count)
            yield f"block-first, {kept} of {size}, {count} outliers", options
    for bits in cache_bits:
        options = dataclasses.replace(exact, cache_bits=bits, cache_dtype=cache_dtype)
        yield f"{bits}-bit cache" + f", {cache_dtype}" * bool(cache_dtype), options
    for rank in cold_ranks:
        tiers = {"device_tokens": length // 10, "host_tokens": room, "cold_rank": rank}
        yield f"cold pages of rank {rank}", dataclasses.replace(exact, **tiers)  # type: ignore[arg-type]
