"""These functions format values for the terminal and the pages. `--help` imports them, so keep the imports light."""

import json


def size(amount: float) -> str:
    from rich.filesize import decimal

    return decimal(round(amount))


def setting(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
