"""A temporary folder in which revisions become the plain folders that the converters read and write."""

import datetime
import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, JsonValue

from blockport.converters.containers.folder import is_weight_file
from blockport.converters.core.options import ConvertOptions
from blockport.converters.core.report import Inspection
from blockport.converters.io.remote import Identity, Remote, make_stand_in, mount, unmount
from blockport.converters.operations.inspection import inspect
from blockport.errors import AmbiguousCheckpointError, BlockportError, VerificationError
from blockport.service.storage.blobs import BLOCK_SIZE, Blob, BlobStore, Blocks, StagedBlob

T = TypeVar("T")
R = TypeVar("R", bound=BaseModel)

_FETCHED_BYTES = 256 * 2**20
_IN_WORKSPACE = r"(?:/(?P<folder>[\w-]+)(?P<inside>/)?)?"
# The converters advise in the command line's terms, where a client has a field to set.
_FIELDS = [*ConvertOptions.model_fields, "tokenizer", "reference", "kernels"]
_FLAGS = re.compile(rf"(?<!\S)--({'|'.join(_FIELDS).replace('_', '-')})(?![\w-])")


@dataclass
class Workspace:
    """Each folder has a label, such as `team/model@revision`, which users see in place of its path."""

    root: Path
    blobs: BlobStore
    stand_ins: dict[Identity, Remote] = field(default_factory=dict)
    _labels: dict[str, str] = field(default_factory=dict)

    def stage(self, blocks: Blocks) -> StagedBlob:
        return self.blobs.stage(self.root, blocks)

    def visit(self, function: Callable[..., T], *arguments: object) -> T:
        """Call a function in a process to which this workspace has been sent."""
        mount(self.stand_ins)
        return function(*arguments)

    def reserve(self, label: str) -> Path:
        """The path for a new folder."""
        name = f"checkpoint-{len(self._labels)}"
        self._labels[name] = label
        return self.root / name

    def assemble(self, label: str, files: Mapping[str, Blob | Path]) -> Path:
        """A new folder with `files`, which are keyed by their path in it."""
        folder = self.reserve(label)
        folder.mkdir()
        self.place(folder, files)
        return folder

    def place(self, folder: Path, files: Mapping[str, Blob | Path]) -> None:
        """As links, or as stand-ins for what is in a bucket."""
        room = _FETCHED_BYTES
        for name in sorted(files, key=lambda name: not name.endswith(".json")):
            path, content = folder / name, files[name]
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, Path):  # A hard link would change the metadata of someone's own file.
                path.symlink_to(content)
            elif isinstance(source := self.blobs.locate(content), Path):
                _link(path, source)
            elif "/" not in name and not is_weight_file(name) and content.size <= room:
                # transformers opens configs and tokenizers by their paths.
                room -= max(content.size, BLOCK_SIZE)
                with path.open("xb") as file:
                    file.writelines(self.blobs.read(content, 0, content.size))
            else:
                stand_in = {make_stand_in(path): source}
                self.stand_ins |= stand_in
                mount(stand_in)

    def describe(self, folder: Path, code_date: datetime.date | None = None) -> Inspection | str:
        """A sound checkpoint's architecture, or the reason that it cannot be told yet."""
        try:
            return self.relabel(inspect(folder, code_date=code_date))
        except AmbiguousCheckpointError as error:
            return self._relabel_text(str(error))

    def relabel(self, record: R) -> R:
        return record.model_validate(self._relabel_json(record.model_dump(mode="json")))

    def relabel_error(self, error: BlockportError) -> None:
        error.args = (self._relabel_text(str(error)),)
        if isinstance(error, VerificationError):
            error.report = self.relabel(error.report)

    def _relabel_json(self, value: JsonValue) -> JsonValue:
        if isinstance(value, dict):
            return {key: self._relabel_json(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._relabel_json(item) for item in value]
        return self._relabel_text(value) if isinstance(value, str) else value

    def _relabel_text(self, text: str) -> str:
        def replace(match: re.Match[str]) -> str:
            return "" if match["inside"] else self._labels.get(match["folder"] or "", "the output")

        return name_fields(re.sub(re.escape(str(self.root)) + _IN_WORKSPACE, replace, text))


def name_fields(text: str) -> str:
    """Advice about the command line's flags, reworded for the fields of a request."""
    return _FLAGS.sub(lambda match: f"`{match[1].replace('-', '_')}`", text)


def _link(path: Path, source: Path) -> None:
    try:
        path.hardlink_to(source)
    except OSError:  # The file system has no hard links.
        path.symlink_to(source)


@contextmanager
def open_workspace(scratch: Path, blobs: BlobStore) -> Iterator[Workspace]:
    """Its folder's name is unique among all machines. Refusals that leave the block name no path of the server."""
    workspace = Workspace(scratch / secrets.token_hex(16), blobs)
    workspace.root.mkdir()
    try:
        yield workspace
    except BlockportError as error:
        workspace.relabel_error(error)
        raise
    finally:
        unmount(workspace.stand_ins)
        shutil.rmtree(workspace.root, ignore_errors=True)
