"""This part of an edit runs in the child process, so it imports no web framework and no database."""

from collections.abc import Mapping

from blockport.converters.io.processes.child import Parent
from blockport.converters.io.source import Source
from blockport.converters.operations.editing.options import EditOptions
from blockport.converters.operations.editing.run import run_edit
from blockport.service.jobs.kinds.conversion.work import IntoStore, Output
from blockport.service.storage.blobs import Blob
from blockport.service.storage.reports import pack
from blockport.service.storage.room import Room
from blockport.service.storage.workspace import Workspace


def edit(
    workspace: Workspace,
    source: Source,
    destination: str,
    tokenizer: Source | None,
    options: EditOptions,
    room: Room,
    finished: Mapping[str, Blob],
    parent: Parent,
) -> Output:
    output = IntoStore(workspace, destination, room, finished, parent.ask)
    report = run_edit(source, output, options, tokenizer=tokenizer, checksums=True, progress=parent.report)
    return Output(pack(report), output.files, workspace.describe(workspace.assemble(destination, output.files)))


def planned_size(
    workspace: Workspace, source: Source, destination: str, tokenizer: Source | None, options: EditOptions
) -> int:
    """Return the bytes that the edit would write, or raise its error if the files' headers show that it cannot work."""
    options = options.model_copy(update={"device": "cpu"})  # Looking for a GPU would import torch.
    output = IntoStore(workspace, destination)
    return sum(run_edit(source, output, options, tokenizer=tokenizer, dry_run=True).files.values())
