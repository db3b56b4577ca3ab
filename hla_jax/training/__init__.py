"""Fine-tuning, and the parts from which a training loop is made."""

from hla_jax.training.accumulation import accumulate
from hla_jax.training.chunked_loss import cross_entropy
from hla_jax.training.distillation import indexer_loss
from hla_jax.training.examples import Example, read_examples
from hla_jax.training.loop import finetune
from hla_jax.training.lora import add_lora
from hla_jax.training.losses import next_token_loss
from hla_jax.training.packing import Batch, Batches
from hla_jax.training.parameters import to_float32
from hla_jax.training.run import Run

__all__ = [
    "Batch",
    "Batches",
    "Example",
    "Run",
    "accumulate",
    "add_lora",
    "cross_entropy",
    "finetune",
    "indexer_loss",
    "next_token_loss",
    "read_examples",
    "to_float32",
]
