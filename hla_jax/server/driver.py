"""The loop that steps engines. Across processes, the first tells the others what to do before each step."""

import contextlib
import json
import queue
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from hla_jax.server.worker import EngineWorker
from sharding.transfers import from_first_process

_STOP = "stop"
_IDLE_SECONDS = 1  # the others wait in a collective, which would time out


class _Command(NamedTuple):
    configuration: str
    method: str
    arguments: Sequence[Any]
    local: Mapping[str, Any] = {}
    """Further arguments, for the first process alone."""


class Driver:
    def __init__(self, workers: Mapping[str, EngineWorker]) -> None:
        self._workers = workers
        self._commands: queue.SimpleQueue[_Command] = queue.SimpleQueue()

    def send(self, configuration: str, method: str, *arguments: Any, **local: Any) -> None:
        """Has a worker's method called before the next step. Any thread may."""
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
        if jax.process_index() > 0:
            return [_Command(*each) for each in json.loads(from_first_process(b"") or b"[]")]
        commands = []
        if not any(worker.has_work for worker in self._workers.values()):
            with contextlib.suppress(queue.Empty):
                commands.append(self._commands.get(timeout=_IDLE_SECONDS))
        commands += [self._commands.get() for _ in range(self._commands.qsize())]
        if jax.process_count() > 1:
            told = json.dumps([each[:3] for each in commands], default=lambda order: order.model_dump())
            from_first_process(told.encode() if commands else b"")
        return commands
