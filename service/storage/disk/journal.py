"""The journal lists the blobs that are being added to a data directory, or removed from it.

A file is moved in before its row is committed, and out after its row is gone, so a row never lacks its file. A crash or
a rollback in between leaves a file without a row, and an entry here, by which it is found. No other file is ever
removed, since a database restored from a backup would make every newer blob look like a leftover.
"""

import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from blockport.converters.io.disk import sync

Direction = Literal["in", "out"]
_DIRECTIONS: tuple[Direction, ...] = ("in", "out")


@dataclass(frozen=True)
class Journal:
    """Each entry is an empty file. Only the holder of the database's write lock changes them."""

    root: Path

    def record(self, hashes: Collection[str], direction: Direction) -> None:
        for sha256 in hashes:
            self._entry(sha256, direction).touch()
        if hashes:
            sync(self.root)

    def is_leaving(self, sha256: str) -> bool:
        return self._entry(sha256, "out").exists()

    def hashes(self, grace_seconds: float | None) -> set[str]:
        """List the blobs that are leaving, and those that began to arrive before the grace period."""
        found = {path.stem for path in self.root.glob("*.out")}
        for path in self.root.glob("*.in"):
            with suppress(FileNotFoundError):
                if grace_seconds is None or path.stat().st_mtime < time.time() - grace_seconds:
                    found.add(path.stem)
        return found

    def forget(self, sha256: str) -> None:
        for direction in _DIRECTIONS:
            self._entry(sha256, direction).unlink(missing_ok=True)

    def _entry(self, sha256: str, direction: Direction) -> Path:
        return self.root / f"{sha256}.{direction}"
