"""Runs each contender in a process of its own, so that none shares threads or memory with another."""

import contextlib
import multiprocessing
import os
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from hla_jax.errors import HlaError


class Worker(contextlib.AbstractContextManager["Worker"]):
    """Holds `build(*arguments)` in another process, whose output goes to `log`."""

    def __init__(self, log: Path, build: Callable[..., Any], *arguments: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._log, self._name = log, build.__name__
        self._process = context.Process(target=_serve, args=(theirs, log), daemon=True)
        self._process.start()
        theirs.close()
        self.call(build, *arguments)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Returns `function(the held object, *arguments)`."""
        try:
            self._pipe.send((function, arguments))
            failure, result = self._pipe.recv()
        except (EOFError, OSError):
            failure = f"its process ended: {self._log.read_text(errors='replace')[-500:]}"
        if failure:
            self.close()
            raise HlaError(f"{self._name} failed: {failure}")
        return result

    def close(self) -> None:
        self._pipe.close()  # an idle worker then ends, and cleans up after itself
        self._process.join(timeout=5)
        self._process.kill()
        self._process.join()

    def __exit__(self, *_: object) -> None:
        self.close()


def _serve(pipe: Connection, log: Path) -> None:
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    held: list[Any] = []
    while True:
        try:
            function, arguments = pipe.recv()
        except EOFError:
            return
        try:
            result = function(*held, *arguments)
        except Exception as error:
            pipe.send((f"{type(error).__name__}: {error}", None))
            return
        pipe.send((None, result if held else None))
        held = held or [result]
