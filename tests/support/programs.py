"""A model's steps compiled from shapes alone."""

import pallas_kernels as pk
from hla_jax.cache.pools import pool_dtype
from hla_jax.cache.size import CacheSize
from hla_jax.engine.abstract_step import AbstractStep
from hla_jax.families import read_release
from hla_jax.planning.inventory import abstract_model, shard_abstract_model
from sharding.mesh import make_mesh


def described(config, backend="auto", dtype="float32", mesh=None):
    model = abstract_model(
        read_release(config), pk.resolve_backend(backend) if backend == "auto" else backend, dtype
    )
    return shard_abstract_model(model, make_mesh(mesh)) if mesh else model


def step_of(model, tokens, sequences=1, context=1 << 20):
    """All ranks together have 16 slots and a cache of `context`. As in the engine, decoding is not split."""
    page, ranks = model.page_tokens(64), model.mesh.degrees.dp if model.mesh else 1
    size = CacheSize(16 // ranks, context // page // ranks, page, pool_dtype(model.dtype, model.backend))
    return AbstractStep(model, size, tokens, sequences, context, split=tokens > sequences)
