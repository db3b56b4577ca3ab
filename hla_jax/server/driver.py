"""The engine loop. Before each step, process 0 broadcasts its commands to any other processes."""

import contextlib
import json
import queue
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from hla_jax.server.worker import EngineWorker
from sharding.transfers import broadcast_bytes

_STOP = "stop"
_IDLE_SECONDS = 1  # other processes wait in a collective, which must not time out


class _Command(NamedTuple):
    configuration: str
    method: str
    arguments: Sequence[Any]
    local: Mapping[str, Any] = {}  # keyword arguments that are not broadcast


class Driver:
    def __init__(self, workers: Mapping[str, EngineWorker]) -> None:
        self._workers = workers
        self._commands: queue.SimpleQueue[_Command] = queue.SimpleQueue()

    def send(self, configuration: str, method: str, *arguments: Any, **local: Any) -> None:
        """Queues a call to a worker's method, to run before the next step. Thread-safe."""
        self._commands.put(_Command(configuration, method, arguments, local))

    def stop(self) -> None:
        self.send("", _STOP)

    def run(self) -> None:
        while True:
            for configuration, method, arguments, local in self._next_commands():
                if method == _STOP:
                    for worker in self._workers.values():
                        worker.cancel_all()
                    return
                getattr(self._workers[configuration], method)(*arguments, **local)
            for worker in self._workers.values():
                worker.step()

    def _next_commands(self) -> list[_Command]:
        # A collective notices a lost process at once, but would wait for the steps that are in flight.
        is_idle = not any(worker.has_work for worker in self._workers.values())
        if jax.process_index() > 0:
            return [_Command(*each) for each in json.loads(broadcast_bytes(b"", by_devices=is_idle) or b"[]")]
        commands = []
        if is_idle:
            with contextlib.suppress(queue.Empty):
                commands.append(self._commands.get(timeout=_IDLE_SECONDS))
        commands += [self._commands.get() for _ in range(self._commands.qsize())]
        if jax.process_count() > 1:
            text = json.dumps(
                [each[:3] for each in commands], default=lambda spec: spec.model_dump(by_alias=True)
            )
            broadcast_bytes(text.encode() if commands else b"", by_devices=is_idle)
        return commands
