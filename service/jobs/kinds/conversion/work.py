"""This part of a conversion runs in the child process, so it imports no web framework and no database."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from blockport.converters.core.options import ReadOptions
from blockport.converters.core.report import ConversionReport
from blockport.converters.formats.reading import read_checkpoint
from blockport.converters.io.files import SourceFile
from blockport.converters.io.processes.child import Parent
from blockport.converters.io.source import Source
from blockport.converters.operations.convert import run_conversion
from blockport.converters.operations.options import ConvertOptions
from blockport.converters.operations.plan import Plan
from blockport.converters.parity.outside.request import OutsideCode
from blockport.converters.tensors.tasks import content_size
from blockport.service.storage.blobs import Blob, StagedBlob
from blockport.service.storage.reports import Packed, pack
from blockport.service.storage.room import Room
from blockport.service.storage.tensor_lists import Survey
from blockport.service.storage.workspace import Workspace


@dataclass(frozen=True)
class IntoStore:
    """This destination writes one file after another into the store."""

    workspace: Workspace
    label: str
    room: Room = field(default_factory=Room)
    finished: Mapping[str, Blob] = field(default_factory=dict)
    """An earlier run of the same conversion wrote these shards."""
    keep: Callable[[str, StagedBlob], Blob] = lambda _, blob: blob
    """This function records a finished shard, so that a later run can resume after it."""
    files: dict[str, Blob] = field(default_factory=dict)

    def check(self, source: Source | None, size: int, inputs: Collection[SourceFile] = ()) -> list[str]:
        """Refuse an output that cannot fit, before any of it is written. Nothing is ever replaced."""
        self.room.require(size, sum(blob.size for blob in self.finished.values()))
        return []

    @contextmanager
    def write(self, plan: Plan, advance: Callable[[int], None]) -> Iterator[Source]:
        advance(0)
        for name, content in plan.contents.items():
            if (done := self.finished.get(name)) and done.size == content_size(content):
                self.files[name] = done
                advance(done.size)
                continue
            blob = self.workspace.blobs.stage_content(self.workspace.root, content, advance)
            self.files[name] = self.keep(name, blob) if name in plan.files.shards else blob
        yield self.workspace.assemble(self.label, self.files)

    def keep_report(self, report: ConversionReport, written: Source) -> None:
        """The report is stored beside the revision, since its timings would make equal outputs differ."""


@dataclass(frozen=True)
class Output:
    report: Packed[ConversionReport]
    files: dict[str, Blob]
    architecture: Survey | str


def convert(
    workspace: Workspace,
    source: Source,
    destination: str,
    tokenizer: Source | None,
    adapter: Source | None,
    options: ConvertOptions,
    outside: OutsideCode,
    room: Room,
    finished: Mapping[str, Blob],
    parent: Parent,
) -> Output:
    output = IntoStore(workspace, destination, room, finished, parent.ask)
    report = run_conversion(
        source,
        output,
        options,
        tokenizer=tokenizer,
        adapter=adapter,
        outside=outside,
        checksums=True,
        progress=parent.report,
    )
    return Output(pack(report), output.files, workspace.describe(workspace.assemble(destination, output.files)))


def rehearse(
    workspace: Workspace,
    source: Source,
    destination: str,
    tokenizer: Source | None,
    adapter: Source | None,
    options: ConvertOptions,
    outside: OutsideCode,
    room: Room,
) -> None:
    """Raise the error of a conversion that the files' headers show cannot work."""
    # Looking for the device would import torch, so that is left to the job.
    output, options = IntoStore(workspace, destination, room), options.model_copy(update={"device": "cpu"})
    run_conversion(source, output, options, tokenizer=tokenizer, adapter=adapter, outside=outside, dry_run=True)


def verifies_without_torch(source: Source, reading: ReadOptions, options: ConvertOptions) -> bool:
    from blockport.converters.operations.forecast import bytes_suffice  # It imports NumPy, which is slow.

    return bytes_suffice(read_checkpoint(source, reading), options)
