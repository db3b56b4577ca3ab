"""Settings of the engine, and what its scheduler is told about a request."""

import dataclasses
import os
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from hla_jax.cache.pools import pool_dtype
from hla_jax.config import BlockConfig, LayerConfig, ModelConfig
from hla_jax.errors import ConfigError, brief, is_integer, is_number, require_integer
from pallas_kernels.scaled_rows import CODE_DTYPES


@dataclass(frozen=True)
class EngineConfig:
    page_size: int = 64
    """Tokens in one page (vLLM's block) of the KV cache."""
    step_tokens: int = 2048
    """The most tokens in one step. A longer prompt uses chunked prefill."""
    max_sequences: int = 16
    """The most sequences that run at once. Others wait."""
    device_tokens: int | None = None
    """KV cache tokens on the device, rounded up to pages. None sizes it once, from the free memory."""
    host_tokens: int = 0
    """Further KV cache tokens in host memory."""
    disk_dir: str | os.PathLike[str] | None = None
    """A folder for further KV cache on the disk. Its files last as long as the model is loaded."""
    prefix_cache: bool = True
    """Whether to use prefix caching, which reuses what a prompt shares with an earlier one."""
    image_cache_bytes: int = 512 << 20
    """Host memory for the features of recent images. The newest are kept even if they are larger."""
    _: dataclasses.KW_ONLY
    snapshot_bytes: int | None = None
    """Device memory for cached prefixes' recurrent state. None is an eighth of what is free, up to 4 GiB."""
    disk_tokens: int | None = None
    """KV cache tokens in `disk_dir`. None sizes it once, to at most half of the free space."""
    eviction: str = "importance"
    """The tiers' eviction policy: "importance" keeps often selected rows longer, and "lru" does not."""
    prefetch: bool = True
    """Whether offloaded rows are fetched to the device before they are selected."""
    max_waiting: int | None = None
    """With this many requests beyond `max_sequences`, a new call raises `BusyError`. None has no limit."""
    max_slowdown: float | None = 3.0
    """The most that other calls' prefill may slow decoding, as a factor. None does not slice prompts."""
    async_scheduling: bool | None = None
    """Whether a decode step starts before the last one's tokens are read. None: from 32 MiB of weights."""
    redundant_experts: int = 0
    """Places for copies of hot experts, on each device of a mesh and in each MoE layer (vLLM's EPLB)."""
    rebalance_steps: int = 1000
    """Steps between two placements of the redundant experts, from the load that was measured."""
    draft_step_tokens: int | None = None
    """Drafts fill a rank's step up to this size, so a large batch gets none. None: 16 on a CPU, else 64."""

    # The settings below change results.
    top_k_blocks: int | None = None
    """Selection looks only inside this many best blocks, and the unfinished one."""
    block_tokens: int = 64
    block_attention: bool = False
    """Whether attention reads those blocks whole, so that the indexer selects nothing inside them."""
    block_outliers: int | None = None
    """Blocks are ranked by this many of their keys, those farthest from their mean, and not by their box."""
    cache_bits: int | None = None
    """8 keeps the KV cache and index keys in 8 bits, with scales for each row."""
    cache_dtype: str | None = None
    """The form of those 8 bits: "fp8" (E4M3) or "int8". None is INT8 on Ascend, and FP8 elsewhere."""
    cold_rank: int | None = None
    """The rank to which full pages in the host and disk tiers are compressed."""

    def __post_init__(self) -> None:
        require_integer("page_size", self.page_size, 1, 2**20)
        require_integer("step_tokens", self.step_tokens, 1, 2**20)
        require_integer("max_sequences", self.max_sequences, 1, 2**16)
        require_integer("image_cache_bytes", self.image_cache_bytes, 0, 2**62)
        require_integer("host_tokens", self.host_tokens, 0)
        require_integer("block_tokens", self.block_tokens, 1, 2**16)
        require_integer("redundant_experts", self.redundant_experts, 0, 2**10)
        require_integer("rebalance_steps", self.rebalance_steps, 1)
        for name, least, most in (
            ("device_tokens", 1, 2**31 - int(self.page_size)),
            ("snapshot_bytes", 0, 2**62),
            ("disk_tokens", 1, 2**31 - 1),
            ("max_waiting", 0, 2**31 - 1),
            ("draft_step_tokens", 2, 2**12),
            ("top_k_blocks", 1, 2**20),
            ("block_outliers", 1, 2**16),
            ("cold_rank", 1, 2**20),
        ):
            if getattr(self, name) is not None:
                require_integer(name, getattr(self, name), least, most)
        for name, value in vars(self).items():
            if is_integer(value):  # NumPy's would overflow in the cache's arithmetic
                object.__setattr__(self, name, int(value))
        self._require_choices()
        for name, idle, needs in (
            ("disk_tokens", self.disk_tokens and self.disk_dir is None, "disk_dir"),
            ("cold_rank", self.cold_rank and not self.has_tiers, "host_tokens or disk_dir"),
            ("cache_dtype", self.cache_dtype and not self.cache_bits, "cache_bits=8"),
            ("block_attention", self.block_attention and not self.top_k_blocks, "top_k_blocks"),
            ("block_outliers", self.block_outliers and not self.top_k_blocks, "top_k_blocks"),
        ):
            if idle:
                raise ConfigError(f"{name} has no effect without {needs}")
        if self.block_outliers and self.block_tokens % self.block_outliers:
            raise ConfigError(
                f"block_outliers={self.block_outliers} must divide block_tokens={self.block_tokens}"
            )

    def _require_choices(self) -> None:
        for name in ("prefix_cache", "prefetch", "block_attention"):
            if not isinstance(value := getattr(self, name), bool | np.bool_):
                raise ConfigError(f"{name} must be True or False, not {brief(value)}")
        if not isinstance(self.async_scheduling, bool | np.bool_ | None):
            raise ConfigError(
                f"async_scheduling must be True, False or None, not {brief(self.async_scheduling)}"
            )
        if not isinstance(self.eviction, str) or self.eviction not in ("importance", "lru"):
            raise ConfigError(f'eviction must be "importance" or "lru", not {brief(self.eviction)}')
        if self.cache_bits is not None and not (is_integer(self.cache_bits) and self.cache_bits == 8):
            raise ConfigError(f"cache_bits must be 8 or None, not {brief(self.cache_bits)}")
        if not isinstance(self.cache_dtype, str | None) or self.cache_dtype not in (None, *CODE_DTYPES):
            raise ConfigError(f'cache_dtype must be "fp8", "int8" or None, not {brief(self.cache_dtype)}')
        if self.max_slowdown is not None and not (is_number(self.max_slowdown) and self.max_slowdown > 1):
            raise ConfigError(f"max_slowdown must be above 1, or None, not {brief(self.max_slowdown)}")
        folder = self.disk_dir
        if folder is not None and not (isinstance(folder, str | os.PathLike) and str(folder).strip()):
            raise ConfigError(f"disk_dir must be a folder's path, not {brief(folder)}")

    @property
    def has_tiers(self) -> bool:
        return self.host_tokens > 0 or self.disk_dir is not None

    @property
    def approximations(self) -> dict[str, Any]:
        """The settings in force that change results."""
        names = "top_k_blocks", *["block_tokens"] * bool(self.top_k_blocks), "block_attention"
        names += "block_outliers", "cache_bits", "cache_dtype", "cold_rank"
        return {name: value for name in names if (value := getattr(self, name))}

    def applied_to(self, config: ModelConfig) -> ModelConfig:
        """Returns `config` with block-first selection in every indexer, if `top_k_blocks` is set."""
        if not self.top_k_blocks:
            return config
        if not config.indexers:
            raise ConfigError("top_k_blocks needs sparse attention, and these layers have no indexer")
        for pool in (indexer.pool for indexer in config.indexers):
            if pool and self.block_tokens % (tokens := pool.tokens):
                raise ConfigError(f"block_tokens must be a multiple of {tokens}, the tokens that share a key")
        if self.block_outliers and self.block_outliers > (most := self._most_outliers(config)):
            raise ConfigError(f"block_outliers must be at most {most} for this model and block_tokens")
        kept = min(self.top_k_blocks, -(-config.max_positions // self.block_tokens))
        blocks = BlockConfig(
            tokens=self.block_tokens,
            kept=kept,
            attended_whole=bool(self.block_attention),
            outliers=self.block_outliers,
        )

        def changed(layer: LayerConfig) -> LayerConfig:
            mixer: Any = layer.mixer
            if not mixer.indexer:
                return layer
            indexer = dataclasses.replace(mixer.indexer, blocks=blocks)
            return dataclasses.replace(layer, mixer=dataclasses.replace(mixer, indexer=indexer))

        return dataclasses.replace(config, layers=tuple(map(changed, config.layers)))

    def _most_outliers(self, config: ModelConfig) -> int:
        """They are among a block's keys, and their scan multiplies int32 positions by their number."""
        keys = min(self.block_tokens // indexer.tokens_per_key for indexer in config.indexers)
        return min(keys, 2**30 // max(config.max_positions, self.page_size, self.block_tokens))

    def for_backend(self, backend: str) -> "EngineConfig":
        """Returns these settings, or raises if the backend cannot honour them."""
        if self.cache_dtype == "fp8" and backend.startswith("ascend"):
            raise ConfigError(f'the {backend} backend has no FP8; use cache_dtype="int8", or leave it out')
        return self


def pool_dtype_for(options: EngineConfig, dtype: str, backend: str) -> DTypeLike:
    """Returns `CacheSpec.dtype` for a model that computes in `dtype` on `backend`."""
    if not options.for_backend(backend).cache_bits:
        return pool_dtype(dtype, backend)
    return CODE_DTYPES[cache_dtype_for(options, backend)]


def cache_dtype_for(options: EngineConfig, backend: str) -> str:
    """Returns the form that an 8-bit cache takes on `backend`."""
    return options.cache_dtype or ("int8" if backend.startswith("ascend") else "fp8")


@dataclass(frozen=True)
class SchedulingParams:
    """What the scheduler is told about a request. It reads them once, when the request is submitted."""

    priority: int = 0
    timeout: float | None = None
    waited: float = 0.0  # seconds of the timeout that passed before the request reached the engine
    scope: bytes = b""  # cached prefixes and image features are shared only within a scope
    keeps_cache: bool = False  # whether to keep the cache for a session, as `Request.end_cache`


def arithmetic_dtype(dtype: Any, on_cpu: bool) -> str:
    name = dtype.strip().lower() if isinstance(dtype, str) else None
    if name == "auto":
        return "float32" if on_cpu else "bfloat16"
    for known in ("float32", "bfloat16"):
        if name == known or (name is None and dtype in (jnp.dtype(known), getattr(jnp, known))):
            return known
    raise ConfigError(f"dtype must be auto, float32 or bfloat16, not {brief(dtype)}")


def rounds_activations(activations: Any) -> bool:
    """Checks the value of `activations`, and returns whether it asks for INT8."""
    if activations is not None and not (
        isinstance(activations, str) and activations.strip().lower() == "int8"
    ):
        raise ConfigError(f'activations must be "int8" or None, not {brief(activations)}')
    return activations is not None
