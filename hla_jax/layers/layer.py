"""A decoder layer, and the loop over layers that the engine, `Model.__call__` and training all run."""

from collections.abc import Iterable

import chex
from flax import nnx

from hla_jax.config import LayerConfig, ModelConfig
from hla_jax.layers.batch import ForwardBatch
from hla_jax.layers.hooks import Hooks, no_hooks
from hla_jax.layers.mixer import Cache, Mixer
from hla_jax.layers.registry import module_for
from hla_jax.layers.residuals import AttentionPort, port
from hla_jax.layers.stream import ResidualStream


class Layer(nnx.Module):
    """A mixer and a feed-forward part. Each has a port: its input norm and its residual connection."""

    def __init__(self, config: LayerConfig, model: ModelConfig) -> None:
        self.mixer_port, self.feed_forward_port = port(model), port(model)
        self.mixer: Mixer = module_for(config.mixer)(config.mixer, model.width, model.eps)
        self.feed_forward = module_for(config.feed_forward)(config.feed_forward, model.width, model.eps)

    def __call__(
        self, stream: ResidualStream, cache: Cache, batch: ForwardBatch, hooks: Hooks = no_hooks
    ) -> tuple[ResidualStream, Cache]:
        # p = p + Mixer(RMSNorm(mix))
        x, mixing = self.mixer_port.read(stream, batch)
        if hooks.wants("attn_mix") and isinstance(self.mixer_port, AttentionPort):  # `read` hides the mix
            mix = self.mixer_port.mix(stream)
            if (patched := hooks("attn_mix", mix)) is not mix:
                x = batch.rms_norm(patched, self.mixer_port.gain, self.mixer_port.eps, dtype=batch.dtype)
        out, new_cache = self.mixer(hooks("attn_in", x), cache, batch, hooks)
        chex.assert_equal_shape([x, out])  # another shape could broadcast in the sum
        stream = self.mixer_port.write(stream, hooks("attn_out", out), mixing, batch)

        # p = p + FeedForward(RMSNorm(mix))
        x, mixing = self.feed_forward_port.read(stream, batch)
        out = self.feed_forward(hooks("ffn_in", x), batch, hooks)
        stream = self.feed_forward_port.write(stream, hooks("ffn_out", out), mixing, batch)

        hidden = self.feed_forward_port.running_sum(stream)
        if (patched := hooks("hidden", hidden)) is not hidden:
            stream = self.feed_forward_port.with_running_sum(stream, patched)
        return stream, new_cache


def run_layers(
    layers: Iterable[Layer],
    stream: ResidualStream,
    caches: Iterable[Cache],
    batch: ForwardBatch,
    hooks: Iterable[Hooks],
) -> tuple[ResidualStream, list[Cache]]:
    """Passes the stream through consecutive layers, each with its own cache and hooks."""
    new_caches = []
    for layer, cache, layer_hooks in zip(layers, caches, hooks, strict=True):
        stream, cache = layer(stream, cache, batch, layer_hooks)
        new_caches.append(cache)
    return stream, new_caches
