"""Times one token's attention over a grouped-query KV cache in BF16, beside a plain read of memory."""

import functools
import statistics
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

import pallas_kernels as pk
from hla_jax.cache.pools import pool_dtype
from hla_jax.checkpoint.reading import aligned_empty
from hla_jax.engine.options import EngineConfig
from hla_jax.tools.bench.settings import Say, Settings
from hla_jax.tools.bench.timing import memory_bandwidth
from pallas_kernels.cpu import limits

HEADS = {"SmolLM2": (9, 3, 64), "Qwen3.5": (16, 2, 256), "Llama 3": (32, 8, 128)}  # query, key, width
CONTEXTS = (1024, 32768)
POOL_BYTES = 1 << 29  # of distinct pages, so that none is still in the processor's caches when it is read
PAGE_SIZE = EngineConfig().page_size


def measure_gqa(settings: Settings, folder: Path, say: Say) -> dict[str, Any]:
    rows = []
    for name, heads in HEADS.items():
        for context in [settings.prompt_tokens] if settings.prompt_tokens else CONTEXTS:
            say(f"the heads of {name}, {context:,} tokens")
            rows.append({"heads": name, "context": context, **_speeds(*heads, context, settings)})
    return {"rows": rows}


def _speeds(heads: int, key_heads: int, width: int, context: int, settings: Settings) -> dict[str, float]:
    row_bytes, pages = key_heads * 2 * width * 2, -(-context // PAGE_SIZE)
    layers = max(1, POOL_BYTES // (pages * PAGE_SIZE * row_bytes))
    rng = np.random.default_rng(0)
    pool = aligned_empty((layers * pages, PAGE_SIZE, key_heads, 2 * width), jnp.dtype(jnp.bfloat16))
    pool[:] = rng.standard_normal(pool.shape[1:])
    q = jnp.asarray(rng.standard_normal((1, heads, width)), jnp.bfloat16)
    tables = jnp.arange(layers * pages, dtype=jnp.int32).reshape(layers, 1, pages)
    attend = functools.partial(_through_layers, q, tables, context, settings.backend)
    held_as = pool_dtype("bfloat16", pk.resolve_backend(settings.backend))
    on_device, ours, reads = jax.device_put(pool.view(held_as)), [], []
    for _ in range(settings.rounds):
        ours.append(layers * context * row_bytes / limits.best_seconds(attend, on_device))
        reads.append(memory_bandwidth(settings.backend))
    return {"bytes_per_second": statistics.median(ours), "read_bytes_per_second": statistics.median(reads)}


def _through_layers(
    q: Float[Array, "1 heads width"],
    tables: Int[Array, "layers 1 pages"],
    context: int,
    backend: str,
    pool: Array,
) -> Float[Array, "1 heads width"]:
    """Attends once for each page table. Each result is the next query, so that the calls cannot overlap."""
    width, last_token = q.shape[-1], pk.Sequences.whole(1, 1)._replace(past=jnp.array([context - 1]))

    def layer(q: Array, table: Array) -> tuple[Array, None]:
        options: dict[str, Any] = {"scale": width**-0.5, "values": (width, 2 * width), "backend": backend}
        return pk.attention(q, pool, last_token._replace(page_table=table), **options), None

    return jax.lax.scan(layer, q, tables)[0]
