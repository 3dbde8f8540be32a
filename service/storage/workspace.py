"""A workspace is a request's or a job's temporary folder, and presents stored files to the converters."""

import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from blockport.converters.core.option_names import options_as_fields
from blockport.converters.core.options import ReadOptions
from blockport.converters.formats.reading import describe_lone_adapter, describe_lone_tokenizer, read_checkpoint
from blockport.converters.io.source import MappedSource, Source
from blockport.converters.operations.inspection import describe
from blockport.errors import AmbiguousCheckpointError, BlockportError, CheckpointError, ConfigError, VerificationError
from blockport.service.storage.blobs import Blob, BlobStore, Blocks, StagedBlob
from blockport.service.storage.reports import PackedVerificationError, pack
from blockport.service.storage.tensor_lists import Survey, pack_tensors

T = TypeVar("T")


@dataclass(frozen=True)
class Workspace:
    root: Path
    blobs: BlobStore

    def stage(self, blocks: Blocks) -> StagedBlob:
        return self.blobs.stage(self.root, blocks)

    def visit(self, function: Callable[..., T], *arguments: object) -> T:
        """Call a function in a job's process, where messages must name options as they do in `open_workspace`."""
        try:
            with options_as_fields():
                return function(*arguments)
        except VerificationError as error:
            raise PackedVerificationError(str(error), pack(error.report)) from None

    def assemble(self, label: str, files: Mapping[str, Blob | Path]) -> Source:
        """Messages call the result `label`, such as `team/model@revision`, and its files by their keys in `files`."""
        places = {name: each if isinstance(each, Path) else self.blobs.locate(each) for name, each in files.items()}
        hashes = {name: each.sha256 for name, each in files.items() if isinstance(each, Blob)}
        return MappedSource.of(label, places, self.root, hashes=hashes)

    def describe(self, folder: Source, options: ReadOptions | None = None) -> Survey | str:
        """Return a sound checkpoint's architecture, or the reason that it cannot be told yet.

        A sound adapter or tokenizer is accepted too, although it has no architecture. So is a vision-language
        model of which only the language model can be read.
        """
        if reason := describe_lone_adapter(folder) or describe_lone_tokenizer(folder):
            return reason
        try:
            checkpoint = read_checkpoint(folder, options)
        except AmbiguousCheckpointError as error:
            return str(error)
        except (CheckpointError, ConfigError) as error:
            with suppress(BlockportError):
                read_checkpoint(folder, (options or ReadOptions()).model_copy(update={"text_only": True}))
                return str(error)
            raise
        return Survey(**dict(describe(checkpoint)), tensor_list=pack_tensors(checkpoint.stored))


@contextmanager
def open_workspace(scratch: Path, blobs: BlobStore) -> Iterator[Workspace]:
    """The folder's name is unique among all machines. Within the block, messages name fields instead of flags."""
    workspace = Workspace(scratch / secrets.token_hex(16), blobs)
    workspace.root.mkdir()
    try:
        with options_as_fields():
            yield workspace
    finally:
        shutil.rmtree(workspace.root, ignore_errors=True)
