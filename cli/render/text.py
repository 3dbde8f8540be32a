"""These helpers lay out every report. None interprets markup, so users' names stay as they are."""

import json
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import BaseModel

    from blockport.converters.core.report import Origin

_COLOURS = {
    "passed": 32,
    "fits": 32,
    "converted": 32,
    "ready": 32,
    "unfinished": 33,
    "unreadable": 33,
    "failed": 31,
    "no": 31,
    "skipped": 33,
    "warning": 33,
    "note": 36,
}


def print_json(report: "BaseModel") -> None:
    print(json.dumps(report.model_dump(mode="json"), indent=2))


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def table(rows: Iterable[Sequence[str]], indent: str = "  ") -> str:
    """Align the cells in columns. On a terminal, status words are coloured and the last column wraps."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)][:-1]
    margin = len(indent) + sum(widths) + 2 * len(widths)
    terminal = sys.stdout.isatty()
    room = max(shutil.get_terminal_size().columns - margin, 40)
    lines = []
    for row in cells:
        left = (
            _paint(cell, terminal) + " " * (width - len(cell) + 2) for cell, width in zip(row, widths, strict=False)
        )
        last = textwrap.wrap(row[-1], room, break_on_hyphens=False, break_long_words=False) if terminal else [row[-1]]
        lines.append((indent + "".join(left) + f"\n{' ' * margin}".join(last)).rstrip())
    return "\n".join(lines)


def _paint(cell: str, terminal: bool) -> str:
    return f"\x1b[{_COLOURS[cell]}m{cell}\x1b[0m" if terminal and cell in _COLOURS else cell


def section(title: str, rows: Sequence[Sequence[str]]) -> list[str]:
    return ["", title, table(rows)] if rows else []


def remarks(notes: Sequence[str], warnings: Sequence[str]) -> list[str]:
    rows = [("note", text) for text in notes] + [("warning", text) for text in warnings]
    return ["", table(rows)] if rows else []


def describe_origin(origin: "Origin") -> str:
    word = {
        "blockport": "version",
        "native": "version",
        "huggingface": "type",
        "megatron": "layout",
        "pytorch": "as a",
    }.get(origin.format, "era")
    return f"{origin.format}, {word} {origin.era}"
