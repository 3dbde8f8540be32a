"""This part of a diff runs in the child process, so it imports no web framework and no database."""

from blockport.converters.core.options import ReadOptions
from blockport.converters.formats.reading import read_checkpoint
from blockport.converters.io.processes.child import Parent
from blockport.converters.io.source import Source
from blockport.converters.operations.diff.report import DiffReport
from blockport.service.storage.reports import Packed, pack


def compare(
    first: tuple[Source, ReadOptions], second: tuple[Source, ReadOptions], parent: Parent
) -> Packed[DiffReport]:
    from blockport.converters.operations.diff.run import diff_checkpoints  # It imports NumPy, which is slow.

    return pack(diff_checkpoints(read_checkpoint(*first), read_checkpoint(*second), parent.report))
