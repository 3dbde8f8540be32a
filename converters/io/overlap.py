"""This module tells what a destination holds, and whether replacing it would harm a file that the run reads."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from blockport.errors import OutputError

UNCHANGED = "and sources are never changed"


def identity(path: Path) -> tuple[int, int] | None:
    """Every name of a file or folder gives the same value, through any link or mount. A missing one gives None."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def files_under(path: Path) -> Iterator[Path]:
    """Yield a file itself, or every file and link below a folder. Links to folders are not entered."""
    if os.path.lexists(path) and not os.path.isdir(path):  # noqa: PTH112 - never raises
        yield path
    for directory, subfolders, names in os.walk(path):
        yield from (Path(directory, name) for name in names)
        yield from filter(os.path.islink, (Path(directory, name) for name in subfolders))


def list_contents(destination: Path) -> list[str]:
    """List the files that are deleted when the destination is replaced."""
    return sorted(
        path.name if path == destination else path.relative_to(destination).as_posix()
        for path in files_under(destination)
    )


def lies_in(path: Path, folder: Path) -> bool:
    """Tell whether the path is the folder or lies below it, either as it is written or where its links lead."""
    wanted = identity(folder)
    spellings = (Path(os.path.abspath(path)), Path(os.path.realpath(path)))  # noqa: PTH100 - keeps the links
    return wanted is not None and any(identity(each) == wanted for one in spellings for each in (one, *one.parents))


def require_no_inputs(destination: Path, inputs: Iterable[Path]) -> None:
    """Refuse a destination that holds one of these files under any name, or a link to the folder of one.

    A link counts in both directions: the one in the destination may be a step on the way from an input to its bytes.
    """
    if not os.path.lexists(destination):
        return
    files = {key: path for path in sorted(inputs) if (key := identity(path)) and not path.is_dir()}
    folders = {key: path.parent for path in files.values() if (key := identity(path.resolve().parent))}
    for held in sorted(files_under(destination)):
        if (key := identity(held)) and (source := files.get(key) or folders.get(key)):
            alias = "" if held == source else f" as {source}"
            raise OutputError(
                f"{destination} holds {held.name}, which this run reads{alias}, {UNCHANGED}. Name another destination."
            )
