"""Replacing one checkpoint's output must not harm another checkpoint that links into that output."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from blockport.converters.io.overlap import files_under, identity, require_no_inputs
from blockport.converters.operations.batch.discover import Found
from blockport.converters.operations.batch.task import own_files


class Sources:
    """This class knows the files of every checkpoint under the root, whether or not the batch has selected it."""

    def __init__(self, found: Sequence[Found]) -> None:
        self._found = found

    def require_none_in(self, destination: Path) -> None:
        """Refuse a destination that holds one of the files under any name, or a link on the way to one."""
        linked = [path for held in files_under(destination) if (path := self._files.get(identity(held)))]
        require_no_inputs(destination, linked)

    @cached_property
    def _files(self) -> dict[object, Path]:
        """Index each file by its identity, and a link also by that of the folder to which it leads."""
        files: dict[object, Path] = {}
        for path in (path for each in self._found for path in own_files(each.folder)):
            if key := identity(path):
                files[key] = path
                if path.is_symlink() and (folder := identity(path.resolve().parent)):
                    files[folder] = path
        return files
