"""These functions format values for the terminal and the pages. `--help` imports them, so keep the imports light."""

import json
from collections.abc import Iterable


def size(amount: float) -> str:
    from rich.filesize import decimal

    return decimal(round(amount))


def some(names: Iterable[str]) -> str:
    """List the first three names, and count the rest."""
    names = list(names)
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def setting(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
