"""This module renders the reports of `convert`, `edit` and `init`."""

import re
from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from blockport.cli.render.checks import check_sections, evidence_line
from blockport.cli.render.edit import edit_sections
from blockport.cli.render.migration import config_changes
from blockport.cli.render.text import describe_origin, remarks, section
from blockport.converters.core.display import size

if TYPE_CHECKING:
    from blockport.converters.core.report import ConversionReport, TensorMove


def render_conversion(report: "ConversionReport") -> str:
    source = report.source
    lines = [f"{source.path} ({describe_origin(source)}) -> {report.destination} ({report.target})"]
    lines += edit_sections(report.edit, every_tensor=report.dry_run) if report.edit else []
    if report.dry_run:
        lines += ["", "Config changes", config_changes(report.config_changes)] if report.config_changes else []
        lines += section("Tensor moves", _tensor_moves(report.tensor_moves))
        lines += section("Files", [(name, size(count)) for name, count in report.files.items()])
    dropped = [
        (reason, [item.name for item in items]) for reason, items in groupby(report.dropped, lambda item: item.reason)
    ]
    rows = [(names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else ""), reason) for reason, names in dropped]
    lines += section("Left behind", rows)
    if report.dry_run or not (report.failed or report.unfinished):
        title = "--overwrite would remove" if report.dry_run else "Removed by --overwrite"
        lines += section(title, [(name,) for name in report.replaced])
    lines += section("Runs in", [(report.runs_in,)] if report.runs_in else [])
    lines += [*check_sections(report), *remarks(report.notes, report.warnings), ""]

    lines += [] if report.dry_run else [evidence_line(report)]
    total = size(sum(report.files.values()))
    if report.failed:
        lines.append("A check failed, so nothing was written.")
    elif report.unfinished:
        lines.append("A check that was asked for could not be made, so nothing was written.")
    elif report.dry_run:
        lines.append(f"Dry run: {total} would be written.")
    else:
        lines.append(
            f"Wrote {total} in {report.seconds:.1f} s. "
            f"Its blockport_report.json lists {len(report.config_changes)} config changes and "
            f"{len(report.tensor_moves)} tensor moves."
        )
    return "\n".join(lines)


def render_init(report: "ConversionReport") -> str:
    written = f"{len(report.tensor_moves)} tensors, {size(sum(report.files.values()))}"
    lines = [f"Wrote {report.destination} ({report.target}): {written}."]
    lines += section("Removed by --overwrite", [(name,) for name in report.replaced])
    return "\n".join([*lines, *remarks(report.notes, report.warnings)])


def _tensor_moves(moves: Sequence["TensorMove"]) -> list[tuple[str, ...]]:
    def sources(move: "TensorMove") -> str:
        names = [re.sub("/weights$", "", name) for name in move.sources]
        return " + ".join(names[:4]) + (f" + {len(names) - 4} more" if len(names) > 4 else "")

    return [
        (
            move.target.removesuffix("/weights"),
            "<-",
            sources(move) + (f" ({', '.join(move.operations)})" if move.operations else ""),
        )
        for move in moves
    ]
