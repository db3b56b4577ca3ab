"""Shows progress: as a bar, or as a line now and then."""

import contextlib
import datetime
import sys
import time
from collections.abc import Callable, Iterator

from rich import progress as bars
from rich.console import Console

_MIN_BAR_BYTES = 256 << 20
_FIRST_LINE_SECONDS, _LONGEST_SILENCE_SECONDS = 2.0, 60.0

Advance = Callable[[int], None]


@contextlib.contextmanager
def progress_bar(label: str, total: int, shown: bool | None, of_bytes: bool = True) -> Iterator[Advance]:
    """Shows a bar on stderr. By default it needs a large total of bytes.

    Other units get a bar in a terminal, and in a log or a notebook lines, once the work has taken a while.
    """
    console = Console(stderr=True)
    if shown is None and not (of_bytes or console.is_terminal):
        yield _ProgressLines(label, total).advance
        return
    sizes = bars.DownloadColumn(), bars.TransferSpeedColumn()
    columns = sizes if of_bytes else (bars.MofNCompleteColumn(), bars.TimeRemainingColumn())
    if shown is None:
        shown = total >= _MIN_BAR_BYTES if of_bytes else total > 0
    with bars.Progress(label, bars.BarColumn(), *columns, console=console, disable=not shown) as bar:
        task = bar.add_task("", total=total)
        yield lambda size: bar.advance(task, size)


class _ProgressLines:
    """Prints the count and the time left, at gaps that double, and at the end."""

    def __init__(self, label: str, total: int) -> None:
        self._label, self._total, self._done = label, total, 0
        self._start, self._due, self._has_printed = time.monotonic(), _FIRST_LINE_SECONDS, False

    def advance(self, count: int) -> None:
        self._done += count
        elapsed = time.monotonic() - self._start
        if count and (elapsed >= self._due or (self._has_printed and self._done == self._total)):
            left = datetime.timedelta(seconds=round(elapsed * (self._total - self._done) / self._done))
            print(
                f"{self._label}: {self._done:,} of {self._total:,}, {left} left", file=sys.stderr, flush=True
            )
            self._due, self._has_printed = elapsed + min(elapsed, _LONGEST_SILENCE_SECONDS), True
