"""The engine's settings that `sparsity` compares, each with its name."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

from hla_jax.engine.options import EngineConfig
from hla_jax.errors import ConfigError, brief, require_integer
from hla_jax.evaluation.reports.sparsity import EXACT

_DEFAULT_BLOCK, _MOST_CHOICES = 64, 100


@dataclasses.dataclass(frozen=True)
class SettingsGrid:
    """The values to try for each of the engine's approximations."""

    block_tokens: Sequence[int]
    top_k_blocks: Sequence[int]
    block_outliers: Sequence[int]
    cache_bits: Sequence[int]
    cold_ranks: Sequence[int]
    cache_dtype: str | None

    def __post_init__(self) -> None:
        for name in "block_tokens", "top_k_blocks", "block_outliers", "cache_bits", "cold_ranks":
            values = getattr(self, name)
            if isinstance(values, str) or not hasattr(values, "__len__") or len(values) > _MOST_CHOICES:
                raise ConfigError(f"{name} must be a list of up to {_MOST_CHOICES}, not {brief(values)}")
        for size in self.block_tokens:
            require_integer("block_tokens", size, 1, 2**16)
        for count in self.block_outliers:
            require_integer("block_outliers", count, 1, 2**16)
            if not len(self.top_k_blocks) or all(size % count for size in self.block_tokens):
                raise ConfigError(f"block_outliers needs top_k_blocks, and block_tokens that {count} divides")
        if self.cache_dtype is not None and not len(self.cache_bits):
            raise ConfigError("cache_dtype has no effect without cache_bits")

    def named_settings(self, length: int) -> dict[str, EngineConfig]:
        """Exact selection comes first. The names are the keys of saved results."""
        room = length + 4 * max([_DEFAULT_BLOCK, *self.block_tokens])
        exact = EngineConfig(max_sequences=1, device_tokens=room, prefix_cache=False)
        changed = functools.partial(dataclasses.replace, exact)
        blocks = {
            f"{kept} of {size}": changed(top_k_blocks=kept, block_tokens=size)
            for size, kept in itertools.product(self.block_tokens, self.top_k_blocks)
        }
        settings = {EXACT: exact} | {f"block-first, {name}": config for name, config in blocks.items()}
        for name, config in blocks.items():
            settings[f"block attention, {name}"] = dataclasses.replace(config, block_attention=True)
        for (name, config), count in itertools.product(blocks.items(), self.block_outliers):
            if config.block_tokens % count == 0:
                with_outliers = dataclasses.replace(config, block_outliers=count)
                settings[f"block-first, {name}, {count} outliers"] = with_outliers
        for bits in self.cache_bits:
            name = f"{bits}-bit cache, {self.cache_dtype}" if self.cache_dtype else f"{bits}-bit cache"
            settings[name] = changed(cache_bits=bits, cache_dtype=self.cache_dtype)
        for rank in self.cold_ranks:
            tiered = changed(device_tokens=length // 10, host_tokens=room, cold_rank=rank)
            settings[f"cold pages of rank {rank}"] = tiered
        return settings
