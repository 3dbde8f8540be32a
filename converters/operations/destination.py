"""A destination is where a conversion puts its output."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from blockport.converters.core.report import REPORT_FILE, ConversionReport
from blockport.converters.io.files import SourceFile
from blockport.converters.io.overlap import list_contents
from blockport.converters.io.publish import check_destination, check_inputs, staged
from blockport.converters.io.source import LocalSource, Source
from blockport.converters.operations.plan import Plan
from blockport.converters.tensors.stream import write_files
from blockport.model.config.section import known


class Destination(Protocol):
    @property
    def label(self) -> str:
        """The report calls the destination by this name."""

    def check(self, source: Source | None, size: int, inputs: Collection[SourceFile] = ()) -> list[str]:
        """Refuse before anything is written, or return the names of the files that the output will replace."""

    def write(self, plan: Plan, advance: Callable[[int], None]) -> AbstractContextManager[Source]:
        """Write the output and give it to the checks. It is published only if the block ends without an error."""

    def keep_report(self, report: ConversionReport, written: Source) -> None: ...


@dataclass(frozen=True)
class Folder:
    path: Path
    overwrite: bool = False
    fingerprint: str | None = None
    """A later batch tells by this fingerprint of the source that the output is up to date."""

    @property
    def label(self) -> str:
        return str(self.path)

    def check(self, source: Source | None, size: int, inputs: Collection[SourceFile] = ()) -> list[str]:
        check_destination(self.path, source.local if source else None, overwrite=self.overwrite, size=size)
        check_inputs(self.path, [file.path for file in inputs if file.path])
        return list_contents(self.path)

    @contextmanager
    def write(self, plan: Plan, advance: Callable[[int], None]) -> Iterator[Source]:
        with staged(self.path, overwrite=self.overwrite) as folder:
            advance(0)
            write_files({folder / name: content for name, content in plan.contents.items()}, advance)
            yield LocalSource(folder)

    def keep_report(self, report: ConversionReport, written: Source) -> None:
        text = report.model_copy(update={"fingerprint": self.fingerprint}).model_dump_json(indent=2)
        (known(written.local) / REPORT_FILE).write_text(text + "\n", encoding="utf-8")
