"""This part of a parity check runs in the child process, so it imports no web framework and no database."""

from blockport.converters.core.options import ReadOptions
from blockport.converters.core.report import ParityReport
from blockport.converters.formats.reading import read_checkpoint
from blockport.converters.io.processes.child import Parent
from blockport.converters.io.source import Source
from blockport.converters.operations.verification import verify
from blockport.service.storage.reports import Packed, pack


def compare(
    source: Source,
    other: Source | None,
    reference: Source | None,
    kernels: bool,
    full_run: bool,
    device: str,
    options: ReadOptions,
    parent: Parent,
) -> Packed[ParityReport]:
    report = verify(
        source,
        other,
        reference=reference,
        kernels=kernels,
        full_run=full_run,
        device=device,
        checksums=True,
        progress=parent.report,
        code_date=options.code_date,
        config=options.source_config,
    )
    return pack(report)


def is_stock(source: Source, options: ReadOptions) -> bool:
    return bool(read_checkpoint(source, options).stock)
