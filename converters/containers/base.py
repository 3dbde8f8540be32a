"""A container is a way to store named tensors. It says where their bytes lie, and nothing of what they mean."""

from dataclasses import dataclass, field
from typing import Protocol

from blockport.converters.io.files import SourceFile
from blockport.converters.io.source import Source
from blockport.converters.tensors.lazy import LazyTensor
from blockport.errors import CheckpointError


@dataclass(frozen=True)
class Contents:
    tensors: dict[str, LazyTensor]
    metadata: dict[str, str] = field(default_factory=dict)


class Container(Protocol):
    """A container may take up one file or a whole folder, so its `source` can be either."""

    name: str

    def detect(self, source: Source) -> bool:
        """Tell from the name or the first bytes whether this container should read the source, whole or damaged."""

    def read(self, source: Source) -> Contents:
        """Find the tensors without loading their values, or raise a `CheckpointError` that names the damage."""


def refuse_lfs_pointer(file: SourceFile, start: bytes) -> None:
    """`start` holds the first eight bytes of the file."""
    if start == b"version ":
        raise CheckpointError(f"{file}: expected weights, found a Git LFS pointer; run `git lfs pull`.")


class NestedStateError(CheckpointError):
    """A file has dicts where tensors were expected, as a trainer's state does."""
