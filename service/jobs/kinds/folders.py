"""The folders of the server that a batch may read."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from blockport.converters.operations.batch.task import own_files
from blockport.errors import CheckpointError, UsageError
from blockport.service.infra.errors import ForbiddenError, NotFoundError

_SETTING = "BLOCKPORT_BATCH_ROOTS"


@dataclass(frozen=True)
class Roots:
    """All paths here have their links resolved."""

    allowed: Sequence[Path]
    data_dir: Path
    """Never read, even if it lies under a root."""

    def folder(self, name: str) -> Path:
        if not self.allowed:
            raise ForbiddenError(f"This server reads no folders. Its operator can allow some with {_SETTING}.")
        if not name.startswith("/"):
            raise UsageError(f"folder: Expected an absolute path on the server, found {name!r}. Begin it with `/`.")
        path = Path(os.path.realpath(name))
        # Before looking at it, so that the answer says nothing of what lies outside.
        if self._root_of(path) is None:
            roots = ", ".join(map(str, self.allowed))
            raise ForbiddenError(
                f"{name} is not among the folders that this server reads ({_SETTING}): {roots}. "
                "Name a folder under one of these."
            )
        if not os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises for a name that is too long
            raise NotFoundError(f"There is no folder {name} on the server. Check the path.")
        return path

    def files(self, folder: Path) -> dict[str, Path]:
        """A checkpoint's files by their path in it. A link to nothing is left for the reader to miss."""
        files = {}
        for path in own_files(folder):
            name, target = path.relative_to(folder).as_posix(), Path(os.path.realpath(path))
            if self._root_of(target) is None:
                raise CheckpointError(
                    f"{name} is a link that leads out of the folders that this server reads. "
                    "Put a copy of the file in its place."
                )
            if os.path.isfile(target):  # noqa: PTH113 - never raises
                files[name] = target
        return files

    def label(self, folder: Path) -> str:
        """What the readers of an output learn of its source: nothing above the root."""
        return f"folder:{self.relative(folder)}"

    def relative(self, folder: Path) -> str:
        """A root itself goes by its name."""
        root = self._root_of(folder)
        return folder.name if root in (None, folder) else str(folder.relative_to(str(root)))

    def _root_of(self, path: Path) -> Path | None:
        if path.is_relative_to(self.data_dir):
            return None
        return next((root for root in self.allowed if path.is_relative_to(root)), None)
