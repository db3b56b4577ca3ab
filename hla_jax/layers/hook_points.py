"""Lists a model's hook points, by tracing each kind of layer. So a new mixer's own points appear too."""

import difflib
import fnmatch
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

import pallas_kernels as pk
from hla_jax.config import LayerConfig, ModelConfig
from hla_jax.errors import ConfigError, brief
from hla_jax.layers.batch import ForwardBatch
from hla_jax.layers.cache_spec import CacheSpec, page_multiple
from hla_jax.layers.hooks import Hooks
from hla_jax.layers.layer import Layer
from hla_jax.layers.residuals import output_port
from hla_jax.layers.stream import ResidualStream
from hla_jax.layers.user_hooks import HookFunction, point_name

RowShape = tuple[int | None, ...]
"""The shape of one token's value. None stands for the number of positions."""

# The library's own losses and checks use these. They work by their exact names, but may change.
_UNLISTED = (
    "attn_mix",
    "decay_logits",
    "queries",
    "kv_rows",
    "index_queries",
    "index_keys",
    "index_weights",
    "expert_scores",
)


class _Collector(Hooks):
    def __init__(self) -> None:
        self.shapes = dict[str, RowShape]()

    def __call__(self, name: str, value: Array) -> Array:
        self.shapes[name] = value.shape[1:]
        return value

    def wants(self, name: str) -> bool:
        return True

    def on_host(self, request: Any, results: Sequence[Array], *arrays: Array) -> list[Array]:
        self.shapes[request.field] = request.row_shape(*arrays)
        return list(results)


@functools.lru_cache(maxsize=16)
def row_shapes(config: ModelConfig) -> Mapping[str, RowShape]:
    """Maps every hook point, in the order in which they are reached, to the shape of one token's value."""
    shapes, kinds = dict[str, RowShape](embedded=(config.width,)), dict[Any, Mapping[str, RowShape]]()
    for index, layer in enumerate(config.layers):
        picks = config.selection_of(index).most_selected if layer.mixer.reuses_selection else 0
        if (layer, picks) not in kinds:
            kinds[layer, picks] = _points_of(layer, config, picks)
        shapes |= {point_name(config.numbers[index], field): x for field, x in kinds[layer, picks].items()}
    return shapes | {"final_hidden": (config.width,), "logits": (config.vocab_size,)}


def listed_points(config: ModelConfig) -> list[str]:
    return [name for name in row_shapes(config) if name.rpartition(".")[2] not in _UNLISTED]


def matching_points(config: ModelConfig, pattern: Any) -> list[str]:
    """Returns the points that a name stands for. In it, `*` matches any text."""
    if not isinstance(pattern, str):
        raise ConfigError(f'a hook point is a name such as "layers.0.attn_out", not {brief(pattern)}')
    if pattern in row_shapes(config):
        return [pattern]
    listed = listed_points(config)
    if found := [name for name in listed if fnmatch.fnmatchcase(name, pattern)]:
        return found
    same_field = [name for name in listed if name.rpartition(".")[2] == pattern.rpartition(".")[2]]
    nearest = difflib.get_close_matches(pattern[:200], same_field or listed, cutoff=0)
    raise ConfigError(
        f"this model has no hook point {brief(pattern)}; the nearest are {', '.join(nearest)}, "
        "and llm.hook_points lists all"
    )


def checked_hooks(config: ModelConfig, functions: Any) -> list[tuple[str, HookFunction]]:
    if not isinstance(functions, Mapping):
        raise ConfigError(f"hooks must be a dict from hook points to functions, not {brief(functions)}")
    for pattern, function in functions.items():
        if not callable(function):
            raise ConfigError(
                f"the hook at {pattern} must be a function(value, context), not {brief(function)}"
            )
    return [(name, each) for pattern, each in functions.items() for name in matching_points(config, pattern)]


def _points_of(layer: LayerConfig, config: ModelConfig, shared_picks: int) -> Mapping[str, RowShape]:
    collector, page_size = _Collector(), page_multiple(config.indexers, on_mesh=False)

    def run(module: Layer) -> None:
        selection = jnp.zeros((1, shared_picks), jnp.int32) if shared_picks else None
        batch = ForwardBatch(pk.Sequences.whole(1, 1), "reference", "float32", shared_selection=selection)
        cache = module.mixer.describe_cache(CacheSpec(1, 1, page_size, "float32"))
        stream = ResidualStream(output_port(config).start(jnp.zeros((1, config.width)), config.depth), 0)
        module(stream, jax.tree.map(jnp.zeros_like, cache), batch, collector)

    jax.eval_shape(run, Layer(layer, config))
    return collector.shapes
