"""Holds back Ctrl-C during work that must not be left half done."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def deferring_interrupt() -> Iterator[None]:
    """A first Ctrl-C takes effect when the block ends, and a second at once."""
    before, is_pending = signal.getsignal(signal.SIGINT), False
    if threading.current_thread() is not threading.main_thread() or not callable(before):
        yield
        return

    def defer(*_: Any) -> None:
        nonlocal is_pending
        is_pending = True
        signal.signal(signal.SIGINT, before)

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
        if is_pending:
            signal.raise_signal(signal.SIGINT)
