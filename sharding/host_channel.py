"""Small messages between processes, through the key-value store of JAX's coordinator.

A collective waits for all that is queued on its devices. These messages touch no device, so a process can
follow one mesh's steps while its own devices work for another.
"""

import json
from collections import Counter
from collections.abc import Collection
from typing import Any

import jax

from sharding.errors import MeshError
from sharding.jax_internals import coordinator_client

_WAIT_MILLISECONDS = 5000  # Ctrl-C is noticed only between two waits
_messages: Counter[tuple[int, int]] = Counter()  # so far, by sender and receiver


def broadcast(data: bytes, sender: int, receivers: Collection[int]) -> bytes:
    """Gives the sender's bytes to the receivers. Other processes keep their own, and nobody else waits."""
    if jax.process_index() == sender:
        for receiver in (each for each in receivers if each != sender):
            _client().key_value_set_bytes(_next_key(sender, receiver), data)
    elif jax.process_index() in receivers:
        return _received(_next_key(sender, jax.process_index()))
    return data


def all_gather(data: bytes) -> list[bytes]:
    """Returns the bytes of each process. Every process must call it."""
    if jax.process_count() == 1:
        return [data]
    processes = range(jax.process_count())
    parts = [broadcast(data, sender, [0]) for sender in processes]
    sizes = json.dumps(list(map(len, parts))).encode()
    sizes, _, joined = broadcast(b"".join([sizes, b"\n", *parts]), 0, processes).partition(b"\n")
    parts, start = [], 0
    for size in json.loads(sizes):
        parts.append(joined[start : (start := start + size)])
    return parts


def _next_key(sender: int, receiver: int) -> str:
    _messages[sender, receiver] += 1
    return f"sharding/{sender}/{receiver}/{_messages[sender, receiver]}"


def _received(key: str) -> bytes:
    """Waits for as long as the sender lives. If that dies, JAX ends this process."""
    while True:
        try:
            data = _client().blocking_key_value_get_bytes(key, _WAIT_MILLISECONDS)
        except jax.errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise
        else:
            _client().key_value_delete(key)
            return data


def _client() -> Any:
    if (client := coordinator_client()) is None:
        raise MeshError("several processes must call jax.distributed.initialize() first")
    return client
