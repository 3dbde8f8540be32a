"""This part of a parity check runs in the child process, so it imports no web framework and no database."""

import datetime

from blockport.converters.core.report import ParityReport
from blockport.converters.io.processes.child import Parent
from blockport.converters.io.source import Source
from blockport.converters.operations.verification import verify


def compare(
    source: Source,
    other: Source | None,
    reference: Source | None,
    kernels: bool,
    device: str,
    code_date: datetime.date | None,
    parent: Parent,
) -> ParityReport:
    return verify(
        source, other, reference=reference, kernels=kernels, device=device, code_date=code_date, progress=parent.report
    )
