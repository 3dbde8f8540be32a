"""These functions format values for the terminal and the pages. `--help` imports them, so keep the imports light."""

import json
from collections.abc import Iterable, Sequence
from itertools import groupby


def size(amount: float) -> str:
    from rich.filesize import decimal

    return decimal(round(amount))


def some(names: Iterable[str]) -> str:
    """List the first three names, and count the rest."""
    names = list(names)
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def setting(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def ranges(numbers: Sequence[int]) -> str:
    """Write rising numbers as `3, 7-9`."""
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
