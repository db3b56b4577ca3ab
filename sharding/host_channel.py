"""Messages between processes, through the key-value store of JAX's coordinator.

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
_PART_BYTES = 4 << 20  # a part must arrive within one wait, or it is asked for again
_messages: Counter[tuple[int, int]] = Counter()  # so far, by sender and receiver


def broadcast(data: bytes, sender: int, receivers: Collection[int]) -> bytes:
    """Gives the sender's bytes to the receivers. Other processes keep their own, and nobody else waits."""
    if jax.process_index() == sender:
        _send(data, [each for each in receivers if each != sender])
    elif jax.process_index() in receivers:
        return _receive(sender)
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


def _send(data: bytes, receivers: Collection[int]) -> None:
    """Sends full parts and then a shorter one. It waits after each full one, so that they cannot pile up."""
    for start in range(0, len(data) + 1, _PART_BYTES):
        part = data[start : start + _PART_BYTES]
        for receiver in receivers:
            _put(part, receiver)
        for receiver in receivers if len(part) == _PART_BYTES else ():
            _take(receiver)


def _receive(sender: int) -> bytes:
    parts = [_take(sender)]
    while len(parts[-1]) == _PART_BYTES:
        _put(b"", sender)
        parts.append(_take(sender))
    return b"".join(parts)


def _put(part: bytes, receiver: int) -> None:
    _client().key_value_set_bytes(_next_key(jax.process_index(), receiver), part)


def _next_key(sender: int, receiver: int) -> str:
    _messages[sender, receiver] += 1
    return f"sharding/{sender}/{receiver}/{_messages[sender, receiver]}"


def _take(sender: int) -> bytes:
    """Waits for as long as the sender lives. If that dies, JAX ends this process."""
    key = _next_key(sender, jax.process_index())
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
