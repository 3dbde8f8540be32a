"""This module works out what the pages show of the differences between two revisions."""

from collections.abc import Sequence
from dataclasses import dataclass

from markupsafe import Markup

from blockport.converters.core.options import ReadOptions
from blockport.converters.formats.reading import read_checkpoint
from blockport.converters.io.source import Source
from blockport.converters.operations.diff.report import DiffReport, SettingDifference
from blockport.converters.operations.diff.settings import of_configs
from blockport.service.storage.reports import Packed
from blockport.service.web.plot import plot_differences
from blockport.service.web.templating import TEMPLATES
from blockport.service.zoo.schemas import File


@dataclass(frozen=True)
class FileDifferences:
    sizes: dict[str, tuple[int | None, int | None]]
    """Each file that differs has its size in both revisions. That is None where a revision lacks it."""
    same: int
    """This many files are the same in both."""


def compare_files(first: Sequence[File], second: Sequence[File]) -> FileDifferences:
    mine, theirs = ({file.path: file for file in files} for files in (first, second))
    same = {path for path, file in mine.items() if file == theirs.get(path)}
    sizes = {
        path: (mine[path].size if path in mine else None, theirs[path].size if path in theirs else None)
        for path in sorted((mine | theirs).keys() - same)
    }
    return FileDifferences(sizes, len(same))


def compare_configs(sides: list[tuple[Source, ReadOptions]]) -> list[SettingDifference]:
    first, second = (read_checkpoint(folder, options).config for folder, options in sides)
    return of_configs(first, second)


def render_diff(packed: Packed[DiffReport], files: FileDifferences | None, depth: int) -> Markup:
    """Render a diff's whole report, which is heavy work for a large model. The first model has `depth` blocks."""
    report = packed.unpack()
    plot = plot_differences(report.blocks, depth) if report.blocks else None
    return Markup(TEMPLATES.get_template("report/diff_report.html").render(report=report, files=files, plot=plot))
