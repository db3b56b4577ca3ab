"""The prefix cache: a tree of pages keyed by content, some with a snapshot of the recurrent state."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from hla_jax.cache.snapshots import SnapshotStore
from hla_jax.prompts.inputs import Span


def root_key(scope: bytes) -> bytes:
    """Returns the key that comes before a sequence's first page. Different scopes share no keys."""
    return hashlib.blake2b(scope, digest_size=20).digest()


def page_keys(
    tokens: Sequence[int], images: Sequence[Span], page_size: int, pages: range, key: bytes
) -> list[bytes]:
    """Hashes each of `pages` with the key before it, starting from `key`, so a key is a path in the tree."""
    pictures = defaultdict[int, bytes](bytes)
    for span in images:  # an image's tokens are all one placeholder
        pictures[span.start // page_size] += span.start.to_bytes(4) + span.picture.digest
    keys, rows = [], np.array(tokens[pages.start * page_size : pages.stop * page_size], np.int32)
    for nth, ids in zip(pages, rows.reshape(len(pages), page_size), strict=True):
        key = hashlib.blake2b(key + ids.tobytes() + pictures.get(nth, b""), digest_size=20).digest()
        keys.append(key)
    return keys


class PrefixTree:
    """The pages of the prefix cache, and snapshots of the recurrent state after some of them.

    State cannot be rewound, so a request resumes only at a snapshot. Without state, `max_snapshots` is None.
    """

    def __init__(self, max_snapshots: int | None = None) -> None:
        self.max_snapshots = max_snapshots
        self.snapshots = SnapshotStore(max_snapshots or 0)
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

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

    def page_of(self, key: bytes) -> int | None:
        return self._pages.get(key)

    def set_page(self, key: bytes, page: int) -> None:
        self._keys.pop(self._pages.get(key, -1), None)
        self._pages[key], self._keys[page] = page, key

    def remove(self, page: int) -> None:
        del self._pages[key := self._keys.pop(page)]
        self.snapshots.remove(key)
