"""The losses of a model on a batch."""

from typing import Any

from jaxtyping import Array, Float

from hla_jax.layers.model import Model
from hla_jax.training.chunked_loss import cross_entropy
from hla_jax.training.images import embed_with_images
from hla_jax.training.packing import Batch


def next_token_loss(model: Model, batch: Batch, remat: bool = True) -> Float[Array, ""]:
    """Returns the mean cross-entropy of the tokens to learn, or a microbatch's part of that mean.

    remat: whether the backward pass computes each layer's activations again, so that they are not kept.
    """
    inputs: dict[str, Any] = {"ids": batch.ids}
    if batch.images is not None:
        inputs = {"embeddings": embed_with_images(model, batch.ids, batch.images)}
    if batch.max_segments > 1:
        inputs |= {"segment_ids": batch.segment_ids, "max_segments": batch.max_segments}
    return cross_entropy(model, model.hidden_states(**inputs, remat=remat), batch.targets, batch.weights)
