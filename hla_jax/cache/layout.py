"""What each array of a layer's cache holds, in terms that no page size or mesh changes."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from hla_jax.cache.pools import draft_cache_size
from hla_jax.cache.size import CacheSize
from hla_jax.layers.draft_model import DraftModel
from hla_jax.layers.model import Model
from hla_jax.layers.weights import Axis
from pallas_kernels import ScaledDtype


@dataclasses.dataclass(frozen=True)
class Part:
    shape: tuple[int, ...]  # of a row, or of a sequence's state, without a backend's padding
    dtype: np.dtype
    tokens_per_row: int = 0  # 0 for recurrent state
    hot: bool = False  # whether the device holds only a buffer of the rows
    head_axis: int | None = None  # the axis of a state that a mesh may pad; see `CacheSpec.kda_state`
    scaled: ScaledDtype | None = None  # the layout of an 8-bit row; `shape` then counts its bytes
    striped: bool = True  # whether a mesh spreads the rows of a page over its devices
    is_ring: bool = False  # whether the state is a ring buffer, with a row for each of the last positions

    @property
    def is_paged_on_device(self) -> bool:
        return self.tokens_per_row > 0 and not self.hot

    @property
    def nbytes(self) -> int:
        """The size of a row, or of a sequence's state."""
        return math.prod(self.shape) * self.dtype.itemsize

    def places(
        self, rows: Int[np.ndarray, " rows"], page_size: int, holders: int
    ) -> tuple[Int[np.ndarray, " rows"], Int[np.ndarray, " rows"]]:
        """Returns each row's page within its sequence and its offset, for pages sharded `holders` ways."""
        holders = holders if self.striped else 1
        page, within = np.divmod((rows + 1) * self.tokens_per_row - 1, page_size)
        offset, each = within // self.tokens_per_row, -(-page_size // self.tokens_per_row) // holders
        return page, offset % holders * each + offset // holders

    def heads(self, stored: tuple[int, ...], shares: int) -> tuple[Any, ...]:
        """Indexes the real heads in a state of the `stored` shape, whose `shares` are each padded."""
        if (axis := self.head_axis) is None:
            return (...,)
        places = np.arange(stored[axis]).reshape(shares, -1)[:, : self.shape[axis] // shares]
        return *[slice(None)] * axis, places.ravel()


class _Parts(CacheSize):
    def pool(self, *row: int | Axis, tokens_per_row: int = 1, split: int = 0) -> Any:
        scaled = self.scaled_dtype(row[-1], split)
        shape = _sizes((*row[:-1], scaled.row_bytes) if scaled else row)
        return Part(shape, np.dtype(self.dtype), tokens_per_row, scaled=scaled)

    def unsplit_pool(self, *row: int | Axis) -> Any:
        return dataclasses.replace(self.pool(*row), striped=False)

    def ring(self, rows: int, *row: int | Axis) -> Any:
        return Part(_sizes((rows, *row)), np.dtype(self.dtype), is_ring=True)

    def hot_pool(self, *row: int | Axis, split: int) -> Any:
        return dataclasses.replace(self.pool(*row, split=split), hot=True)

    def state(self, *shape: int | Axis) -> Any:
        return Part(_sizes(shape), np.dtype(np.float32))

    def kda_state(self, *shape: int | Axis, key_heads: int) -> Any:
        head_axis = [isinstance(axis, tuple) for axis in shape].index(True)
        return dataclasses.replace(self.state(*shape), head_axis=head_axis)


def _sizes(axes: tuple[int | Axis, ...]) -> tuple[int, ...]:
    return tuple(axis[0] if isinstance(axis, tuple) else axis for axis in axes)


def parts_of(model: Model, size: CacheSize, draft: DraftModel | None = None) -> list[list[Part]]:
    """Returns each layer's parts, in the order of its cache's leaves. A draft's layers come last."""
    own, of_draft = (_Parts(**vars(each)) for each in (size, draft_cache_size(model, size)))
    caches = [layer.mixer.describe_cache(own) for layer in model.layers]
    return list(map(jax.tree.leaves, [*caches, *(draft.describe_cache(of_draft) if draft else ())]))
