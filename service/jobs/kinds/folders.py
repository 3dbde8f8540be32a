"""A job may read only the folders of the server that lie under the roots which the operator has allowed."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from blockport.converters.operations.batch.task import own_files, survey
from blockport.converters.operations.options import ConvertOptions
from blockport.errors import CheckpointError, UsageError
from blockport.service.infra.errors import ForbiddenError, NotFoundError
from blockport.service.infra.settings import Settings

_SETTING = "BLOCKPORT_BATCH_ROOTS"


@dataclass(frozen=True)
class Roots:
    """All paths here have their links resolved."""

    allowed: Sequence[Path]
    data_dir: Path
    """The data directory is never read, even if it lies under a root."""

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(settings.batch_roots, settings.data_dir.expanduser().resolve())

    def folder(self, name: str) -> Path:
        if not self.allowed:
            raise ForbiddenError(f"This server reads no folders. Its operator can allow some with {_SETTING}.")
        if not name.startswith("/"):
            raise UsageError(f"folder: Expected an absolute path on the server, found {name!r}. Begin it with `/`.")
        path = Path(os.path.realpath(name))
        # This check comes first, so that the answer does not reveal what exists outside the roots.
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
        """Return a checkpoint's files by their paths in it. A broken link is left out, so the reader reports it."""
        files = {}
        for path in own_files(folder):
            name = path.relative_to(folder).as_posix()
            target = self._follow(path, name)
            if os.path.isfile(target):  # noqa: PTH113 - never raises
                files[name] = target
        return files

    def recording(self, path: Path) -> Path:
        """Return the file that holds a checkpoint's recording. One next to a root lies outside it."""
        if self._root_of(path) is None:
            raise CheckpointError(f"{path.name} is not in the folders that this server reads. Move it into one.")
        return self._follow(path, path.name)

    def fingerprint(self, folder: Path, options: ConvertOptions, recording: Path | None) -> str:
        """Return a text that changes with a checkpoint's files, and with its recording, which may lie outside it."""
        fingerprint = survey(folder, options)[1]
        if recording is None:
            return fingerprint
        return f"{fingerprint} {(status := self.recording(recording).stat()).st_size} {status.st_mtime_ns}"

    def label(self, folder: Path) -> str:
        """Return the name by which an output refers to its source. The name reveals nothing above the root."""
        return f"folder:{self.relative(folder)}"

    def relative(self, folder: Path) -> str:
        """Return the folder's path below its root, or its name if it is a root itself."""
        root = self._root_of(folder)
        return folder.name if root in (None, folder) else str(folder.relative_to(str(root)))

    def _follow(self, path: Path, name: str) -> Path:
        if self._root_of(target := Path(os.path.realpath(path))) is None:
            raise CheckpointError(
                f"{name} is a link that leads out of the folders that this server reads. "
                "Put a copy of the file in its place."
            )
        return target

    def _root_of(self, path: Path) -> Path | None:
        if path.is_relative_to(self.data_dir):
            return None
        return next((root for root in self.allowed if path.is_relative_to(root)), None)
