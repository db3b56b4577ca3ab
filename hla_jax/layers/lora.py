"""Low-rank adaptation (LoRA) as a weight format, over a dense or a packed matrix."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from hla_jax.errors import ConfigError
from hla_jax.layers.weights import Weight, WeightFormat, format_of, metadata, named_weights
from sharding import LOGICAL_AXES, collectives


class LoraWeight(WeightFormat, nnx.Module):
    """`base + scale * lora_b @ lora_a`, which is never formed.

    Weights that are parts of one stored matrix share one `lora_a`, as they do in PEFT. If `transposed`, the
    base holds each head's rows of the stored matrix as columns, as MLA's `key_up` does.

    Over a stack of experts, the factors are stacks too. `expert_ranks` has each expert's own rank, which is 0
    if it has no adapter. Beyond that rank both factors are zero, so neither gets a gradient there.
    """

    fusable = False

    def __init__(
        self,
        base: Weight,
        a: nnx.LoRAParam,
        b: nnx.LoRAParam,
        scale: float,
        transposed: bool = False,
        expert_ranks: tuple[int, ...] = (),
    ) -> None:
        self.base, self.lora_a, self.lora_b = base, a, b
        self.scale, self.transposed, self.expert_ranks = scale, transposed, expert_ranks

    @property
    def rank(self) -> int:
        return self.lora_a.get_value().shape[-2]

    @property
    def variables(self) -> list[nnx.Variable]:
        return [*format_of(self.base).variables, self.lora_a, self.lora_b]

    @property
    def shape(self) -> tuple[int, ...]:
        return format_of(self.base).shape

    def operand(self) -> Any:
        raise ConfigError("a matrix with a LoRA adapter can only be multiplied through `multiply`")

    def multiply(self, x: Array, matmul: Callable[[Array, Any], Array]) -> Array:
        down, up = self._own_columns(x.shape[-1]), self.lora_b.get_value()
        down = jnp.broadcast_to(down, (*up.shape[:-2], *down.shape[-2:]))
        if self.transposed:
            down, up = up.mT, down.mT
        # The scale goes before the last product, where XLA cannot fuse it into the sum for some shapes only.
        narrow = (self.scale * matmul(x, down)).astype(x.dtype)
        return format_of(self.base).multiply(x, matmul) + matmul(narrow, up)

    def _own_columns(self, count: int) -> Float[Array, "rank inputs"]:
        """Returns `lora_a`. An MLP's `down` that a mesh keeps whole gets only this device's hidden units."""
        a, known = self.lora_a.get_value(), metadata(self.lora_a)
        if not (known.get("kept_whole") and known["logical_axes"][1] == "mlp"):
            return a
        columns = collectives.index(LOGICAL_AXES["mlp"]) * count + np.arange(count)
        return a.at[:, columns].get(mode="fill", fill_value=0)


def lora_weights(module: Any) -> dict[str, LoraWeight]:
    """Returns the adapted weights by their dotted paths."""
    return {path: each for path, each in named_weights(module, whole=True) if isinstance(each, LoraWeight)}


def base_of(weight: Weight) -> Weight:
    """Returns a weight without its adapter, if it has one."""
    return weight.base if isinstance(weight, LoraWeight) else weight
