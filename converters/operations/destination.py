"""Where a conversion puts its output."""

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
        """Refuse before anything is written."""

    def open(self) -> AbstractContextManager[Path]:
        """The folder in which the checks will find the output. It counts only if the block ends without an error."""

    def write(self, plan: Plan, folder: Path, advance: Callable[[int], None]) -> None: ...

    def keep_report(self, report: ConversionReport, folder: Path) -> None: ...


@dataclass(frozen=True)
class Folder:
    path: Path
    overwrite: bool = False
    fingerprint: str | None = None
    """Of the source, for a later batch to tell that this output is up to date."""

    def check(self, source: Path | None, size: int) -> None:
        check_destination(self.path, source, overwrite=self.overwrite, size=size)

    def open(self) -> AbstractContextManager[Path]:
        return staged(self.path, overwrite=self.overwrite)

    def write(self, plan: Plan, folder: Path, advance: Callable[[int], None]) -> None:
        write_files({folder / name: content for name, content in plan.contents.items()}, advance)

    def keep_report(self, report: ConversionReport, folder: Path) -> None:
        text = report.model_copy(update={"fingerprint": self.fingerprint}).model_dump_json(indent=2)
        (folder / REPORT_FILE).write_text(text + "\n", encoding="utf-8")
