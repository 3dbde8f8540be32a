"""Readers get their files from a `Source`, which hides whether they lie in a folder, in a bucket or on a Hub."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from blockport.converters.io.files import SourceFile, missing, unreadable
from blockport.converters.io.remote import Remote
from blockport.errors import CheckpointError

_COPIED_BYTES = 256 << 20
_LEAST_COPY = 1 << 20
"""A smaller file counts as this large, which bounds the number of copies too."""


@dataclass(frozen=True)
class LocalCopy:
    path: Path
    label: str

    def quote(self, error: Exception) -> str:
        """Return a library's message about this folder, with the source's label where it has the folder's path."""
        return str(error).replace(str(self.path), self.label)


class Source(ABC):
    """A source is a file or a folder in a tree of named files. It can be pickled.

    As with a `Path`, `source / "a/b"` names something inside it, which need not exist. `str(source)` is what messages
    call it, and tells nothing of where a server keeps the bytes.
    """

    headers_only = False
    """If this is set, reading tensors' values means a long download, so a reader looks only at those it must."""

    @property
    def local(self) -> Path | None:
        """Return the path, if this is an ordinary file or folder of this machine."""
        return None

    @property
    def known_sha256(self) -> str | None:
        """Return the file's hash, if it can be told without reading the file."""
        return None

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def __truediv__(self, name: str) -> Self: ...

    @abstractmethod
    def is_file(self) -> bool: ...

    @abstractmethod
    def is_folder(self) -> bool:
        """A link to a folder does not count, so that a walk of the tree cannot loop or leave it."""

    @abstractmethod
    def names(self) -> list[str]:
        """List the files and folders directly inside this folder, sorted and with dotfiles."""

    @abstractmethod
    def file(self) -> SourceFile:
        """Return this file as it is now, ready to be read by range."""

    @abstractmethod
    def local_copy(self, wanted: Callable[[str], bool]) -> AbstractContextManager[LocalCopy]:
        """Give a real folder to a library that opens files by their paths.

        It has every file that is on this machine, and the small `wanted` ones among the others at the top level.
        """

    def walk(self, prefix: str = "") -> Iterator[tuple[str, Self]]:
        """Yield every file below this folder, with its name relative to the folder."""
        for name in self.names():
            if (child := self / name).is_folder():
                yield from child.walk(f"{prefix}{name}/")
            elif child.is_file():
                yield prefix + name, child


@dataclass(frozen=True)
class LocalSource(Source):
    """Messages call a file or folder of this machine by its path."""

    path: Path

    def __str__(self) -> str:
        return str(self.path)

    @property
    def local(self) -> Path:
        return self.path

    @property
    def name(self) -> str:
        return self.path.name

    def __truediv__(self, name: str) -> Self:
        return type(self)(self.path / name)

    def is_file(self) -> bool:
        return os.path.isfile(self.path)  # noqa: PTH113 - never raises

    def is_folder(self) -> bool:
        return os.path.isdir(self.path) and not self.path.is_symlink()  # noqa: PTH112 - never raises

    def names(self) -> list[str]:
        try:
            return sorted(os.listdir(self.path))  # noqa: PTH208 - only the names are needed
        except FileNotFoundError:
            raise CheckpointError(
                f"{self}: expected a checkpoint folder, but there is no such path. "
                "Check its spelling, or write hf://owner/name for a model on the Hub."
            ) from None
        except NotADirectoryError:
            raise CheckpointError(f"{self}: expected a checkpoint folder, found a file. Name its folder.") from None
        except OSError as error:
            raise unreadable(self, error) from None

    def file(self) -> SourceFile:
        return SourceFile.at(self.path, str(self))

    def local_copy(self, wanted: Callable[[str], bool]) -> AbstractContextManager[LocalCopy]:
        return nullcontext(LocalCopy(self.path, str(self)))


_Tree = dict[str, "_Tree | Path | Remote"]


@dataclass(frozen=True, eq=False)
class MappedSource(Source):
    """Each file of a mapped source lies wherever its mapping says: under any path of this machine, or remotely."""

    _entry: _Tree | Path | Remote | None
    _label: str
    _prefix: str
    _scratch: Path
    headers_only: bool = False
    _hashes: Mapping[str, str] = field(default_factory=dict)
    _inside: str = ""

    @classmethod
    def of(
        cls,
        label: str,
        files: Mapping[str, Path | Remote],
        scratch: Path,
        *,
        prefix: str = "",
        headers_only: bool = False,
        hashes: Mapping[str, str] | None = None,
    ) -> Self:
        """Messages call the whole tree `label`, and a file by its name after `prefix`. Copies go in `scratch`."""
        tree: _Tree = {}
        for name, content in files.items():
            *parents, last = name.split("/")
            folder = tree
            for parent in parents:
                inner = folder.setdefault(parent, {})
                assert isinstance(inner, dict)
                folder = inner
            folder[last] = content
        return cls(tree, label, prefix, scratch, headers_only, hashes or {})

    def __str__(self) -> str:
        return self._prefix + self._inside if self._inside else self._label

    @property
    def known_sha256(self) -> str | None:
        return self._hashes.get(self._inside)

    @property
    def name(self) -> str:
        return self._inside.rpartition("/")[2]

    def __truediv__(self, name: str) -> Self:
        entry = self._entry
        for part in name.split("/"):
            entry = entry.get(part) if isinstance(entry, dict) else None
        return replace(self, _entry=entry, _inside=f"{self._inside}/{name}".removeprefix("/"))

    def is_file(self) -> bool:
        return self._entry is not None and not self.is_folder()

    def is_folder(self) -> bool:
        return isinstance(self._entry, dict)

    def names(self) -> list[str]:
        return sorted(self._entry) if isinstance(self._entry, dict) else []

    def file(self) -> SourceFile:
        if self._entry is None or isinstance(self._entry, dict):
            raise missing(self)
        return SourceFile.at(self._entry, str(self))

    @contextmanager
    def local_copy(self, wanted: Callable[[str], bool]) -> Iterator[LocalCopy]:
        from tempfile import TemporaryDirectory  # It is slow to import, and `inspect` never needs it.

        room = _COPIED_BYTES
        with TemporaryDirectory(dir=self._scratch) as folder:
            for name, child in sorted(self.walk(), key=lambda item: not item[0].endswith(".json")):
                copy = Path(folder, name)
                if isinstance(child._entry, Path):
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    copy.symlink_to(child._entry.absolute())
                elif "/" not in name and wanted(name) and (file := child.file()).size <= room:
                    room -= max(file.size, _LEAST_COPY)
                    copy.write_bytes(file.read(0, file.size))
            yield LocalCopy(Path(folder), str(self))


def as_source(source: Source | str | os.PathLike[str]) -> Source:
    return source if isinstance(source, Source) else LocalSource(Path(source))
