"""A progress bar."""

import contextlib
from collections.abc import Callable, Iterator

from rich import progress as bars
from rich.console import Console

_MIN_BAR_BYTES = 256 << 20

Advance = Callable[[int], None]


@contextlib.contextmanager
def progress_bar(label: str, total: int, shown: bool | None, of_bytes: bool = True) -> Iterator[Advance]:
    """Shows a bar on stderr. By default it needs a large total of bytes, or for other units a terminal."""
    console = Console(stderr=True)
    sizes = bars.DownloadColumn(), bars.TransferSpeedColumn()
    columns = sizes if of_bytes else (bars.MofNCompleteColumn(), bars.TimeRemainingColumn())
    if shown is None:
        shown = total >= _MIN_BAR_BYTES if of_bytes else console.is_terminal and total > 0
    with bars.Progress(label, bars.BarColumn(), *columns, console=console, disable=not shown) as bar:
        task = bar.add_task("", total=total)
        yield lambda size: bar.advance(task, size)
