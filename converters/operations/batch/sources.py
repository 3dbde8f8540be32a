"""Replacing one checkpoint's output must not harm any file that the batch reads."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from blockport.converters.io.overlap import files_under, identity, require_no_inputs
from blockport.converters.operations.batch.discover import Found
from blockport.converters.operations.batch.recordings import Recordings
from blockport.converters.operations.batch.task import own_files
from blockport.errors import CheckpointError


class Sources:
    """This class knows the files of every checkpoint under the root, whether or not the batch has selected it.

    It also knows their recordings, and the file of the config that the batch was given.
    """

    def __init__(self, found: Sequence[Found], recordings: Recordings | None, config: Path | None) -> None:
        self._found, self._recordings, self._config = found, recordings, config

    def require_none_in(self, destination: Path) -> None:
        """Refuse a destination that holds one of the files under any name, or a link on the way to one."""
        linked = [path for held in files_under(destination) if (path := self._files.get(identity(held)))]
        require_no_inputs(destination, linked)

    @cached_property
    def _files(self) -> dict[object, Path]:
        """Index each file by its identity, and a link also by that of the folder to which it leads."""
        files: dict[object, Path] = {}
        for path in self._paths():
            if key := identity(path):
                files[key] = path
                if path.is_symlink() and (folder := identity(path.resolve().parent)):
                    files[folder] = path
        return files

    def _paths(self) -> Iterator[Path]:
        if self._config:
            yield self._config
        for each in self._found:
            yield from own_files(each.folder)
            if self._recordings:
                with suppress(CheckpointError):  # The checkpoint's own row says that it has none.
                    yield self._recordings.find(each.folder)
