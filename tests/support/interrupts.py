"""Ctrl-C at a chosen line."""

import contextlib
import itertools
import sys


@contextlib.contextmanager
def interrupt_at(line_count, modules=("hla_jax.engine", "hla_jax.cache")):
    """Raises KeyboardInterrupt before that line of the code of the modules whose names start so."""
    lines = itertools.count()

    def on_line(frame, event, _):
        if event == "line" and next(lines) == line_count:
            raise KeyboardInterrupt
        return on_line

    previous = sys.gettrace()
    sys.settrace(lambda frame, *_: on_line if frame.f_globals["__name__"].startswith(modules) else None)
    try:
        yield
    finally:
        sys.settrace(previous)
