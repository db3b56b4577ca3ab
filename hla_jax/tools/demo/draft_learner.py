"""One step of the draft's distillation, through the module that the engine runs."""

import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Float, Int

from hla_jax.layers.batch import ForwardBatch
from hla_jax.layers.block_draft import BlockDraft
from hla_jax.layers.block_draft_cache import BlockAttentionConfig, Heads
from hla_jax.layers.draft_model import Target
from hla_jax.tools.demo.batch import EinsumBatch
from hla_jax.tools.demo.draft_examples import Blocks
from hla_jax.tools.demo.recipe import Stage
from hla_jax.training.accumulation import accumulate
from hla_jax.training.optimizers import adamw
from hla_jax.training.parameters import Parameters, Tree
from pallas_kernels.cache.rotary import rotate

State = tuple[Tree, Any]
_CONFIDENCE_WEIGHT = 0.1
# These heads of the last layer are supervised to attend to a digit's origin. Otherwise they stall.
_GUIDED_HEADS = 2


class _TextContext(NamedTuple):
    """One text's keys and values, for many blocks at once. Each sees the positions before its anchor."""

    keys: Heads
    values: Heads
    positions: Int[Array, "blocks rows"]
    scores: Any = None
    """After `attend`, the input of its softmax: [key_heads, group, rows, positions]."""

    def attend(
        self, q: Heads, k: Heads, v: Heads, config: BlockAttentionConfig, batch: ForwardBatch
    ) -> tuple[Heads, Self]:
        assert config.causal and config.window
        own, tokens, rows = self.positions.ravel(), len(self.keys), self.positions.shape[1]
        seen, anchors = jnp.concatenate([jnp.arange(tokens), own]), jnp.repeat(self.positions[:, 0], rows)
        block, distance = jnp.arange(len(own)) // rows, own[:, None] - seen
        visible = jnp.hstack([seen[:tokens] < anchors[:, None], block[:, None] == block])
        visible &= (distance >= 0) & (distance < config.window)

        frequencies = jnp.array(config.rotary.frequencies, jnp.float32)
        q = rotate(q, own[:, None] * frequencies, config.rotary.scale)
        k = rotate(jnp.concatenate([self.keys, k]), seen[:, None] * frequencies, config.rotary.scale)
        grouped = q.reshape(len(q), config.key_heads, -1, config.head_width) * config.head_width**-0.5
        scores = jnp.where(visible, jnp.einsum("qhgk,shk->hgqs", grouped, k), -1e30)
        out = jnp.einsum("hgqs,shv->qhgv", jax.nn.softmax(scores), jnp.concatenate([self.values, v]))
        return out.reshape(q.shape), self._replace(scores=scores)


class BlockOutputs(NamedTuple):
    logits: Float[Array, "rows vocab"]
    confidence: Float[Array, " rows"]  # before its sigmoid
    last_scores: Float[Array, "heads rows positions"]


def block_outputs(draft: BlockDraft, target: Target, text: Blocks) -> BlockOutputs:
    """Runs one text's blocks. The Markov head gets the true previous tokens."""
    batch = _batch(max(text.taps.shape[1], text.ids.size))
    context, positions = draft.context(list(jnp.float32(text.taps)), batch), jnp.asarray(text.positions)
    contexts = [
        _TextContext(*layer.mixer.keys_and_values(context, batch), positions) for layer in draft.layers
    ]
    previous = jnp.asarray(text.ids)
    ids = draft.block_ids(previous[:, 0], previous.shape[1])
    hidden, used = draft.decode(ids, contexts, batch, target)
    logits = draft.with_markov_bias(target.logits(hidden, batch), previous.ravel(), batch)
    features = jnp.hstack([hidden, batch.embed(draft.markov_embedding, previous.ravel())])
    confidence = batch.linear(jax.lax.stop_gradient(features), draft.confidence, bias=draft.confidence_bias)
    return BlockOutputs(logits, confidence[:, 0], jnp.concatenate(used[-1].scores))


def _batch(rows: int) -> ForwardBatch:
    return EinsumBatch.of_rows(jnp.int32(rows), "reference", "float32")


def _loss(draft: BlockDraft, target: Target, text: Blocks) -> tuple[Array, Array]:
    """Returns one text's loss, and the share of its drafted tokens that greedy decoding would accept."""
    logits, confidence, scores = block_outputs(draft, target, text)
    hidden = jnp.float32(text.final_hidden).reshape(len(logits), -1)
    wanted, own = jax.nn.softmax(target.logits(hidden, _batch(len(hidden)))), jax.nn.softmax(logits)
    # The confidence head learns the chance that a sampled draft is accepted, which is the sum of min(p, q).
    chance = jax.lax.stop_gradient(jnp.minimum(wanted, own).sum(axis=-1))
    losses = optax.softmax_cross_entropy(logits, wanted)
    losses += _CONFIDENCE_WEIGHT * optax.sigmoid_binary_cross_entropy(confidence, chance)
    origins = jnp.broadcast_to(text.origins.ravel(), (_GUIDED_HEADS, len(logits)))
    misses = optax.softmax_cross_entropy_with_integer_labels(scores[:_GUIDED_HEADS], jnp.maximum(origins, 0))
    losses += jnp.where(origins >= 0, misses, 0).mean(axis=0)
    accepted = jnp.cumprod((own.argmax(axis=-1) == wanted.argmax(axis=-1)).reshape(text.ids.shape), axis=1)
    return losses.mean(where=text.in_reply.ravel()), accepted.mean(where=text.in_reply)


class DraftLearner:
    """The target's embedding and head stay as they are."""

    def __init__(self, draft: BlockDraft, target: Target, stage: Stage) -> None:
        module: Any = draft
        self.parameters = Parameters(module, nnx.Param)
        self._target, self._stage = target, stage
        warmup_steps = stage.steps // 40
        rate = optax.warmup_cosine_decay_schedule(0, stage.rate, warmup_steps, stage.steps, stage.rate / 50)
        self._optimiser = adamw(rate, weight_decay=0.1, b2=0.98)
        self.update = jax.jit(self._update)

    def start(self) -> State:
        return (trained := self.parameters.trained()), self._optimiser.init(trained)

    def _update(self, state: State, texts: Blocks) -> tuple[State, Any]:
        """Returns the next state, with the loss and each task's acceptance."""

        def loss(trained: Tree, text: Blocks) -> tuple[Array, Array]:
            draft: Any = self.parameters.model_with(trained, {})
            return _loss(draft, self._target, text)

        (trained, opt_state), tasks = state, self._stage.tasks
        gradient_of = functools.partial(jax.value_and_grad(loss, has_aux=True), trained)
        (values, accepted), sums = accumulate(gradient_of, texts)
        gradients = jax.tree.map(lambda x: x / len(values), sums)
        updates, opt_state = self._optimiser.update(gradients, opt_state, trained)
        by_task = {task: accepted.mean(where=jnp.array([each == task for each in tasks])) for task in tasks}
        return (optax.apply_updates(trained, updates), opt_state), (values.mean(), by_task)
