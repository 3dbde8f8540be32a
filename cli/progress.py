"""This module draws progress bars on standard error if that is a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from blockport.converters.core.display import size

_BYTE_STAGES = {"writing", "hashing", "uploading", "downloading", "checking", "copying"}


@contextmanager
def progress_bars() -> Iterator[Callable[[str, int, int], None]]:
    if not sys.stderr.isatty():
        yield lambda *_: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

    columns = (
        TextColumn("{task.description:<11}"),
        BarColumn(),
        TextColumn("{task.fields[amount]}"),
        TimeRemainingColumn(),
    )
    tasks: dict[str, TaskID] = {}
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bars:

        def update(stage: str, done: int, total: int) -> None:
            amount = f"{size(done)} of {size(total)}" if stage in _BYTE_STAGES else f"{done} of {total}"
            if stage not in tasks:
                tasks[stage] = bars.add_task(stage.capitalize(), total=total, amount=amount)
            bars.update(tasks[stage], completed=done, total=total, amount=amount)

        yield update
