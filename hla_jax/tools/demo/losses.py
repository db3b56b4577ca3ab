"""What each stage minimises."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

import pallas_kernels as pk
from hla_jax.cache.size import CacheSize
from hla_jax.layers import blocks
from hla_jax.layers.hooks import Recorder
from hla_jax.layers.layer import run_layers
from hla_jax.layers.model import Model
from hla_jax.layers.stream import ResidualStream
from hla_jax.layers.weights import operand
from hla_jax.tools.demo.batch import TextBatch, TowerBatch
from hla_jax.tools.demo.drawings import COLOURS
from hla_jax.tools.demo.examples import IMAGE, Images, Text
from hla_jax.tools.demo.recipe import BLOCK_TOKENS, Stage

# A log-decay of -0.1. With a slower one, the state after a long text would be unlike any in training.
_SLOWEST_DECAY_LOGIT = -3.9
_DISTILLATION = 0.1
# These are told where an answer comes from. Left to find out, they stall at a digit or two.
_GUIDED_HEADS = 2
_BLOCK_SHARPNESS, _QUESTION_TOKENS = 3, 48


class Internals(NamedTuple):
    """What the losses need from inside the layers, as read at hook points."""

    decay_logits: list[Float[Array, "tokens heads key"]]
    """For each KDA layer, the input of the decay's sigmoid."""
    log_attention: Float[Array, "answers heads tokens"]
    """The logarithm of dense attention's weights."""
    index_scores: Float[Array, "answers tokens"]
    index_queries: Float[Array, "answers heads width"]
    index_weights: Float[Array, "answers heads"]
    index_keys: Float[Array, "tokens width"]


def features_of(model: Model, images: Images) -> Float[Array, "images tokens width"]:
    return jax.vmap(functools.partial(_features, model))(images.patches, images.grids)


def _features(model: Model, patches: Any, grid: Any) -> Array:
    batch = TowerBatch.of_rows(grid.prod(), "reference", "float32")
    x, angles = model.vision.embedding(patches, grid, batch)
    for block in model.vision.blocks:
        x = block(x, angles, batch)
    return model.vision.merger(x, grid, batch)


def answer_logits(
    model: Model, sparse: bool, embedded: Float[Array, "tokens width"], rows: Int[Array, " answers"]
) -> tuple[Float[Array, "answers vocab"], Internals]:
    batch = TextBatch(pk.Sequences.whole(1, len(embedded)), "reference", "float32", rows, sparse)
    caches = jax.tree.map(jnp.zeros_like, model.describe_cache(CacheSize(1, 1, len(embedded), "float32")))
    stream = ResidualStream(model.output_port.start(embedded, model.config.depth), 0)
    recorders = [Recorder() for _ in model.layers]
    stream, _ = run_layers(model.layers, stream, caches, batch, recorders)
    hidden, _ = model.output_port.read(stream, batch)

    mixers: list[Any] = [layer.mixer for layer in model.layers]
    *kda_layers, (attention, last) = zip(mixers, [each.used for each in recorders], strict=True)
    decays = [
        jnp.exp(operand(kda.log_rate))[:, None] * (seen["decay_logits"] + operand(kda.decay_bias))
        for kda, seen in kda_layers
    ]
    log_attention = jax.nn.log_softmax(
        batch.attention_scores(last["queries"], last["kv_rows"], attention.config.scale)
    )
    q, weights, keys = last["index_queries"], last["index_weights"], last["index_keys"]
    seen = Internals(
        decays, log_attention, batch.index_scores(q, weights, keys), q[rows], weights[rows], keys
    )
    return batch.linear(hidden[rows], model.output_matrix), seen


def tower_loss(model: Model, probe: Array, images: Images) -> tuple[Array, Array]:
    """Through a linear `probe`, which is not kept. Each token must tell, so that attention may read any."""
    logits = features_of(model, images) @ probe.T
    real = jnp.arange(logits.shape[1]) < images.grids.prod(axis=1, keepdims=True) // 4
    loss, right = jnp.zeros(()), jnp.ones_like(real)
    for part, labels in zip(jnp.split(logits, [len(COLOURS)], axis=-1), images.labels.T, strict=True):
        loss += optax.softmax_cross_entropy(part, jax.nn.one_hot(labels, part.shape[-1])[:, None]).mean(
            where=real
        )
        right &= part.argmax(axis=-1) == labels[:, None]
    return loss, right.mean(where=real)


def text_loss(
    model: Model, stage: Stage, features: Float[Array, "rows width"], text: Text
) -> tuple[Array, Array]:
    """With the share of the answer's tokens that were right."""
    embedded = jnp.where(
        text.sources[:, None] < 0, operand(model.embedding)[text.ids], features[text.sources]
    )
    logits, seen = answer_logits(
        model, stage.name == "sparse" or stage.last, embedded, jnp.asarray(text.rows)
    )
    taught = text.targets >= 0
    # Between a sum over tokens and a mean, or chat's long fixed phrases would drown the keys.
    weights = taught * (taught.sum() * len(taught)) ** -0.5
    loss = (weights * optax.softmax_cross_entropy_with_integer_labels(logits, text.targets * taught)).sum()
    loss += sum(jax.nn.relu(_SLOWEST_DECAY_LOGIT - z).mean() for z in seen.decay_logits)
    origins = text.origins[:, None, None]
    wanted = (
        (origins == jnp.arange(len(embedded))) | (origins == IMAGE) & (text.sources >= 0) | (origins == -1)
    )
    loss -= weights @ jax.nn.logsumexp(seen.log_attention[:, :_GUIDED_HEADS], axis=2, where=wanted).mean(
        axis=1
    )
    right = (logits.argmax(axis=-1) == text.targets).mean(where=taught)
    if stage.name.startswith("dense"):
        return loss, right
    attended = jax.lax.stop_gradient(jnp.exp(seen.log_attention).mean(axis=1))
    if stage.last:
        guided = jax.lax.stop_gradient(jnp.exp(seen.log_attention[:, :_GUIDED_HEADS]).mean(axis=1))
        attended = jnp.where(origins[:, 0] == -1, attended, guided)
    divergence = (weights * optax.kl_divergence(jax.nn.log_softmax(seen.index_scores), attended)).sum()
    if stage.blocks:
        divergence += weights @ _block_loss(seen, text)
    return divergence if stage.name.startswith("indexer") else loss + _DISTILLATION * divergence, right


def _block_loss(seen: Internals, text: Text) -> Float[Array, " answers"]:
    """On the scores' logarithms, so that only a wider ratio lowers it, and not a larger scale.

    An edge may cut the needle, so the blocks that must win are the two with the origin at an end.
    """
    (q, weights), keys = blocks.bounding_queries(seen.index_queries, seen.index_weights), seen.index_keys

    def logits_of(members: Array) -> Float[Array, "answers blocks"]:
        scores = (weights[..., None] * jax.nn.relu(q @ blocks.summary_of(members).mT)).sum(axis=1)
        return _BLOCK_SHARPNESS * jnp.log1p(scores)

    ahead, origins = jnp.arange(BLOCK_TOKENS), text.origins[:, None]
    members = (origins[..., None] + jnp.stack([ahead, -ahead])).clip(0, text.rows[:, None, None])
    starts = jnp.arange(0, len(keys), BLOCK_TOKENS)
    # The needle may reach into a neighbour, and the question resembles it.
    rivals = jnp.abs(starts + BLOCK_TOKENS // 2 - origins) > BLOCK_TOKENS
    rivals &= starts + BLOCK_TOKENS + _QUESTION_TOKENS <= text.rows[:, None]
    others = jnp.where(rivals, logits_of(keys.reshape(len(starts), BLOCK_TOKENS, -1)), -1e30)
    lead = logits_of(keys[members]) - jax.nn.logsumexp(others, axis=1, keepdims=True)
    return jnp.where(text.origins >= 0, jax.nn.softplus(-lead).mean(axis=1), 0)
