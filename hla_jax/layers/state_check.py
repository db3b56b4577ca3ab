"""Checks that rejected tokens can be kept out of every mixer's recurrent state."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

import pallas_kernels as pk
from hla_jax.config import MixerConfig, ModelConfig
from hla_jax.errors import ConfigError
from hla_jax.layers.batch import ForwardBatch
from hla_jax.layers.cache_spec import CacheSpec, page_multiple
from hla_jax.layers.drafted_rows import DeferredState, DraftedRows, RowSubset
from hla_jax.layers.registry import module_for

_SLOTS = 2  # the pools have one page, so this tells the state from them


@functools.lru_cache(maxsize=16)
def require_replayable(config: ModelConfig) -> None:
    for mixer in {layer.mixer: None for layer in config.layers if not layer.mixer.reuses_selection}:
        if not _is_replayable(mixer, config):
            raise ConfigError(
                f"a draft cannot be used with {mixer.title} layers, since a rejected token would stay in "
                "their state; a mixer's state must be what batch.gated_kda or batch.windows returns"
            )


def _is_replayable(config: MixerConfig, model: ModelConfig) -> bool:
    spec, replayed = CacheSpec(_SLOTS, 1, page_multiple(model.indexers, on_mesh=False), "float32"), set[int]()
    mixer = module_for(config)(config, model.width, model.eps)
    shapes = mixer.describe_cache(spec)
    states = {nth for nth, leaf in enumerate(jax.tree.leaves(shapes)) if len(leaf) == _SLOTS}

    def run(mixer: Any, cache: Any) -> None:
        one = RowSubset(pk.Sequences.whole(1, 1), jnp.zeros(1, jnp.int32))
        deferred = DeferredState(DraftedRows(one, one, one.rows), "reference")
        batch = ForwardBatch(one.sequences, "reference", "float32", deferred=deferred)
        _, cache = mixer(jnp.zeros((1, model.width)), cache, batch)
        replayed.update(nth for replay in deferred.take_replays(cache, ()) for nth in replay.leaves)

    if states:
        jax.eval_shape(run, mixer, shapes)
    return states <= replayed
