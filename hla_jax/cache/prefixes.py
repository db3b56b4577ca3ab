"""The prefix cache: a tree of pages keyed by content, some with a snapshot of the recurrent state."""

import hashlib
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hla_jax.prompts.inputs import Span

Snapshot = dict[int, Any]  # one sequence's recurrent state, for each layer that has any
IsAwaited = Callable[[bytes, int], bool]


def page_keys(
    tokens: Sequence[int], images: Sequence[Span], page_size: int, pages: int, root: bytes = b""
) -> list[bytes]:
    """Hashes each page with all before it, so a key is a path in the tree. Different roots share no keys."""
    pictures = defaultdict[int, bytes](bytes)
    for span in images:  # an image's tokens are all one placeholder
        pictures[span.start // page_size] += span.start.to_bytes(4) + span.picture.digest
    keys, key = [], hashlib.blake2b(root, digest_size=20).digest()
    for nth, ids in enumerate(np.array(tokens[: pages * page_size], np.int32).reshape(pages, page_size)):
        key = hashlib.blake2b(key + ids.tobytes() + pictures.get(nth, b""), digest_size=20).digest()
        keys.append(key)
    return keys


class PrefixTree:
    """The pages of the prefix cache, and snapshots of the recurrent state after some of them.

    State cannot be rewound, so a request resumes only at a snapshot. Without state, `max_snapshots` is None.
    """

    def __init__(self, max_snapshots: int | None = None) -> None:
        self.max_snapshots = max_snapshots
        self.snapshots: OrderedDict[bytes, Snapshot] = OrderedDict()
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._depths: dict[bytes, int] = {}  # of snapshots

    def __contains__(self, page: int) -> bool:
        return page in self._keys

    def match(self, keys: Sequence[bytes]) -> tuple[list[int], int]:
        """Returns the pages of the longest cached prefix, and how many of them a request can use."""
        pages = []
        for key in keys:
            if (page := self._pages.get(key)) is None:
                break
            pages.append(page)
        usable = len(pages)
        while usable and self.max_snapshots is not None and keys[usable - 1] not in self.snapshots:
            usable -= 1
        return pages, usable

    def use_snapshot(self, key: bytes) -> Snapshot | None:
        if key in self.snapshots:
            self.snapshots.move_to_end(key)
        return self.snapshots.get(key)

    def page_of(self, key: bytes) -> int | None:
        return self._pages.get(key)

    def set_page(self, key: bytes, page: int) -> None:
        self._keys.pop(self._pages.get(key, -1), None)
        self._pages[key], self._keys[page] = page, key

    def add_snapshot(self, key: bytes, depth: int, snapshot: Snapshot, is_awaited: IsAwaited) -> None:
        """Adds a snapshot, and evicts the least recently used. Those that requests await go last."""
        if key in self._pages:
            self._depths[key], self.snapshots[key] = depth, snapshot
            self.snapshots.move_to_end(key)
        while len(self.snapshots) > (self.max_snapshots or 0):
            spare = (each for each in self.snapshots if not is_awaited(each, self._depths[each]))
            del self.snapshots[leaving := next(spare, next(iter(self.snapshots)))], self._depths[leaving]

    def remove(self, page: int) -> None:
        del self._pages[key := self._keys.pop(page)]
        self.snapshots.pop(key, None)
        self._depths.pop(key, None)
