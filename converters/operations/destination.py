"""A destination takes a conversion's output. It is a folder here, and a zoo's storage in the service."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from blockport.converters.core.report import REPORT_FILE, ConversionReport
from blockport.converters.io.publish import check_destination, staged
from blockport.converters.operations.plan import Plan
from blockport.converters.tensors.stream import write_files


class Destination(Protocol):
    @property
    def path(self) -> Path: ...

    def check(self, source: Path | None, size: int) -> None:
        """Refuse, before anything is written, if an output of this size from this source cannot go here."""

    def open(self) -> AbstractContextManager[Path]:
        """Give the folder where the checks will find the output. It is published if the block raises nothing."""

    def write(self, plan: Plan, folder: Path, advance: Callable[[int], None]) -> None: ...

    def keep_report(self, report: ConversionReport, folder: Path) -> None: ...


@dataclass(frozen=True)
class Folder:
    path: Path
    overwrite: bool = False
    fingerprint: str | None = None
    """A later batch compares this fingerprint of the source to tell whether the output is up to date."""

    def check(self, source: Path | None, size: int) -> None:
        check_destination(self.path, source, overwrite=self.overwrite, size=size)

    def open(self) -> AbstractContextManager[Path]:
        return staged(self.path, overwrite=self.overwrite)

    def write(self, plan: Plan, folder: Path, advance: Callable[[int], None]) -> None:
        write_files({folder / name: content for name, content in plan.contents.items()}, advance)

    def keep_report(self, report: ConversionReport, folder: Path) -> None:
        text = report.model_copy(update={"fingerprint": self.fingerprint}).model_dump_json(indent=2)
        (folder / REPORT_FILE).write_text(text + "\n", encoding="utf-8")
