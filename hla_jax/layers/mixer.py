"""The interface of a token mixer, such as KDA or attention. examples/shifted_attention.py adds one."""

from typing import Any, ClassVar

from flax import nnx
from jaxtyping import Array, Float

from hla_jax.config import MixerConfig
from hla_jax.layers.batch import ForwardBatch
from hla_jax.layers.cache_spec import CacheSpec
from hla_jax.layers.cost import MixerCost
from hla_jax.layers.hooks import Hooks, no_hooks
from hla_jax.layers.registry import module_for

Cache = Any
"""A mixer's KV cache and recurrent state: a pytree with the structure that `describe_cache` gives."""


class Mixer(nnx.Module):
    """A token mixer, as the engine, planner and sessions know it. It takes `(config, width, eps)`."""

    config: Any
    Cost: ClassVar[type[MixerCost]] = MixerCost
    """What the planner is told about this mixer. A subclass nests its own."""

    def __call__(
        self, x: Float[Array, "tokens width"], cache: Cache, batch: ForwardBatch, hooks: Hooks = no_hooks
    ) -> tuple[Float[Array, "tokens width"], Cache]:
        """Returns the output in float32, and the cache with these tokens added."""
        raise NotImplementedError

    def describe_cache(self, spec: CacheSpec) -> Cache:
        """Declares each array of the cache and its sharding, through the methods of `spec`."""
        raise NotImplementedError

    def recurrent_state(self, cache: Cache) -> Float[Array, "slots *state"] | None:
        """Returns the array of the cache that a trace shows as `kda_state`, if there is one."""
        return None


def cost_of(config: MixerConfig) -> MixerCost:
    return module_for(config).Cost(config)
