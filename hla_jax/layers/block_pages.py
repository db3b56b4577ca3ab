"""The pool of index keys, viewed with one selection block as a page."""

import jax.numpy as jnp
from jaxtyping import Array

import pallas_kernels as pk
from hla_jax.config import BlockConfig
from hla_jax.layers.batch import ForwardBatch
from pallas_kernels.pages import Pool


def keys_by_block(config: BlockConfig, keys: Pool, summaries: Pool, batch: ForwardBatch) -> tuple[Pool, int]:
    """Returns that view of `keys`, and how many blocks an ordinary page has."""
    per_page = summaries.shape[1] * batch.page_shards // (config.outliers or 1)
    return keys.reshape(len(keys) * per_page, -1, keys.shape[2]), per_page


def block_places(sequences: pk.Sequences, sequence: Array, block: Array, per_page: int) -> Array:
    """Returns where the sequences' blocks lie in that view."""
    nth = jnp.minimum(block // per_page, sequences.page_table.shape[1] - 1)
    return sequences.page_table[sequence, nth] * per_page + block % per_page
