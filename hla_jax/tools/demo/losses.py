"""The loss of each training stage."""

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
from hla_jax.training import distillation

# A log-decay of -0.1. With a slower one, the state after a long text would be unlike any in training.
_SLOWEST_DECAY_LOGIT = -3.9
_DISTILLATION = 0.1
# These heads are supervised to attend to the answer's origin. Otherwise they stall at a digit or two.
_GUIDED_HEADS = 2
_BLOCK_SHARPNESS, _QUESTION_TOKENS = 3, 48


class Activations(NamedTuple):
    """Activations that the losses read at hook points."""

    decay_logits: list[Float[Array, "tokens heads key"]]  # the input of each KDA layer's decay sigmoid
    log_attention: Float[Array, "answers heads tokens"]  # the log of dense attention's weights
    index_scores: Float[Array, "answers tokens"]
    index_queries: Float[Array, "answers heads width"]
    index_weights: Float[Array, "answers heads"]
    index_keys: Float[Array, "tokens width"]


def image_features(model: Model, images: Images) -> Float[Array, "images tokens width"]:
    return jax.vmap(functools.partial(_features, model))(images.patches, images.grids)


def _features(model: Model, patches: Any, grid: Any) -> Array:
    return model.vision(patches, grid, TowerBatch.of_rows(grid.prod(), "reference", "float32"))


def answer_logits(
    model: Model, sparse: bool, embedded: Float[Array, "tokens width"], rows: Int[Array, " answers"]
) -> tuple[Float[Array, "answers vocab"], Activations]:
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
    scores = batch.attention_scores(last["queries"], last["kv_rows"], attention.config.scale)
    log_attention = jax.nn.log_softmax(scores)
    q, weights, keys = last["index_queries"], last["index_weights"], last["index_keys"]
    index_scores = batch.index_scores(q, weights, keys)
    seen = Activations(decays, log_attention, index_scores, q[rows], weights[rows], keys)
    return batch.linear(hidden[rows], model.output_matrix), seen


def tower_loss(model: Model, probe: Array, images: Images) -> tuple[Array, Array]:
    """Classifies every image token, so that attention may read any. The linear `probe` is not kept."""
    logits = image_features(model, images) @ probe.T
    real = jnp.arange(logits.shape[1]) < images.grids.prod(axis=1, keepdims=True) // 4
    loss, right = jnp.zeros(()), jnp.ones_like(real)
    for part, labels in zip(jnp.split(logits, [len(COLOURS)], axis=-1), images.labels.T, strict=True):
        one_hot = jax.nn.one_hot(labels, part.shape[-1])[:, None]
        loss += optax.softmax_cross_entropy(part, one_hot).mean(where=real)
        right &= part.argmax(axis=-1) == labels[:, None]
    return loss, right.mean(where=real)


def text_loss(
    model: Model, stage: Stage, features: Float[Array, "rows width"], text: Text
) -> tuple[Array, Array]:
    """Returns the loss, and the accuracy on answer tokens."""
    is_text = text.sources[:, None] < 0
    embedded = jnp.where(is_text, operand(model.embedding)[text.ids], features[text.sources])
    sparse = stage.name == "sparse" or stage.last
    logits, seen = answer_logits(model, sparse, embedded, jnp.asarray(text.rows))
    mask = text.targets >= 0
    # Weighted between a sum and a mean over tokens, or chat's long fixed phrases would outweigh the keys.
    weights = mask * (mask.sum() * len(mask)) ** -0.5
    loss = (weights * optax.softmax_cross_entropy_with_integer_labels(logits, text.targets * mask)).sum()
    loss += sum(jax.nn.relu(_SLOWEST_DECAY_LOGIT - z).mean() for z in seen.decay_logits)
    origins = text.origins[:, None, None]
    at_origin = (origins == jnp.arange(len(embedded))) | (origins == IMAGE) & (text.sources >= 0)
    wanted = at_origin | (origins == -1)
    log_mass = jax.nn.logsumexp(seen.log_attention[:, :_GUIDED_HEADS], axis=2, where=wanted)
    loss -= weights @ log_mass.mean(axis=1)
    right = (logits.argmax(axis=-1) == text.targets).mean(where=mask)
    if stage.name.startswith("dense"):
        return loss, right
    attended = jax.lax.stop_gradient(jnp.exp(seen.log_attention).mean(axis=1))
    if stage.last:
        guided = jax.lax.stop_gradient(jnp.exp(seen.log_attention[:, :_GUIDED_HEADS]).mean(axis=1))
        attended = jnp.where(origins[:, 0] == -1, attended, guided)
    divergence = weights @ distillation.divergence(attended, seen.index_scores)
    if stage.blocks:
        divergence += weights @ _block_loss(seen, text)
    return divergence if stage.name.startswith("indexer") else loss + _DISTILLATION * divergence, right


def _block_loss(seen: Activations, text: Text) -> Float[Array, " answers"]:
    """A contrastive loss on log block scores, so that only a wider ratio lowers it, not a larger scale.

    A block boundary may cut the needle, so the positives are the two blocks that start or end at the origin.
    """
    (q, weights), keys = blocks.bounding_queries(seen.index_queries, seen.index_weights), seen.index_keys

    def logits_of(members: Array) -> Float[Array, "answers blocks"]:
        scores = (weights[..., None] * jax.nn.relu(q @ blocks.summary_of(members).mT)).sum(axis=1)
        return _BLOCK_SHARPNESS * jnp.log1p(scores)

    ahead, origins = jnp.arange(BLOCK_TOKENS), text.origins[:, None]
    members = (origins[..., None] + jnp.stack([ahead, -ahead])).clip(0, text.rows[:, None, None])
    starts = jnp.arange(0, len(keys), BLOCK_TOKENS)
    # The needle may reach into a neighbour, and the question resembles it.
    negatives = jnp.abs(starts + BLOCK_TOKENS // 2 - origins) > BLOCK_TOKENS
    negatives &= starts + BLOCK_TOKENS + _QUESTION_TOKENS <= text.rows[:, None]
    others = jnp.where(negatives, logits_of(keys.reshape(len(starts), BLOCK_TOKENS, -1)), -1e30)
    margin = logits_of(keys[members]) - jax.nn.logsumexp(others, axis=1, keepdims=True)
    return jnp.where(text.origins >= 0, jax.nn.softplus(-margin).mean(axis=1), 0)
