"""The `with` blocks in which hooks hold.

A model's open blocks are a static attribute of it. So the copies that JAX's and NNX's transforms make have
them too, and `jit` traces again when they change.
"""

import dataclasses
import logging
import threading
from typing import Any

import jax

from hla_jax.errors import ConfigError
from hla_jax.layers.user_hooks import NO_HOOKS, HookFunction, HookSet

_log = logging.getLogger("hla_jax")
_changing = threading.Lock()


@dataclasses.dataclass(eq=False)
class _Block:
    added: list[tuple[str, HookFunction]]
    thread: int = dataclasses.field(default_factory=threading.get_ident)
    is_open: bool = True
    was_used: bool = False
    after: dict[HookSet, HookSet] = dataclasses.field(default_factory=dict)
    """What it makes of the outer blocks' hooks. That stays one object, by which a session knows its cache."""


@dataclasses.dataclass(frozen=True, repr=False)
class OpenBlocks:
    blocks: tuple[_Block, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenBlocks, ()  # a deep copy of a model has no hooks

    def __repr__(self) -> str:
        return f"OpenBlocks({[name for block in self.blocks for name, _ in block.added]})"


class HookBlock:
    """The context manager of `Model.hooks`. It may be entered more than once."""

    def __init__(self, model: Any, added: list[tuple[str, HookFunction]]) -> None:
        self._model, self._added, self._entered = model, added, list[_Block]()

    def __enter__(self) -> None:
        self._entered.append(block := _Block(self._added))
        self._update(block)

    def __exit__(self, kind: type | None, *_: object) -> None:
        block = next((each for each in self._entered[::-1] if each.thread == threading.get_ident()), None)
        self._entered.remove(block := block or self._entered[-1])
        block.is_open = False
        self._update()
        if kind is None and block.added and not block.was_used:
            _log.warning(
                "No call used the hooks at %s. They do not reach other threads, earlier copies of the "
                "model, or a jitted function that closes over it. Inside nnx.grad or nnx.jit, use "
                "model.hooks on the function's own argument.",
                block.added[0][0],
            )

    def _update(self, *entered: _Block) -> None:
        with _changing:
            still_open = (block for block in self._model.hook_blocks.blocks if block.is_open)
            # Not by `setattr`, which NNX refuses inside `jax.grad` of a function that closes over the model.
            vars(self._model)["hook_blocks"] = OpenBlocks((*still_open, *entered))


def active_hooks(model: Any) -> HookSet:
    """Returns the hooks that the calling thread has set on a model."""
    hooks = NO_HOOKS
    for block in (block for block in model.hook_blocks.blocks if block.is_open):
        if block.thread == threading.get_ident():
            if hooks not in block.after:
                block.after[hooks] = hooks.followed_by(block.added)
            hooks, block.was_used = block.after[hooks], True
        elif any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(model)):
            raise ConfigError("another thread has hooks on this model, and jit cannot tell the two apart")
    return hooks
