"""This module renders a migrated config's changes as a diff."""

from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from blockport.cli.render.text import describe_origin, printable, remarks, section
from blockport.converters.core.display import setting

if TYPE_CHECKING:
    from blockport.converters.core.report import ConfigChange, MigrationReport


def render_migration(report: "MigrationReport") -> str:
    lines = [f"{report.source.path} ({describe_origin(report.source)}) -> {report.target}", ""]
    lines.append(config_changes(report.changes) if report.changes else "  It needs no change.")
    lines += section("Left to do by hand", list(report.obsolete_keys.items()))
    return "\n".join([*lines, *remarks(report.notes, report.warnings)])


def config_changes(changes: Sequence["ConfigChange"]) -> str:
    """Show each old setting, what it became and why, in the form of a diff."""
    lines = []
    for source, group in groupby(changes, lambda change: change.source):
        related = list(group)
        if source is not None:
            lines.append(f"- {source}: {setting(related[0].old)}")
        for change in related:
            reason = "" if change.reason == "Renamed." else f"  # {change.reason}"
            if change.target is None:
                lines[-1] += f"  # Dropped. {change.reason}"
            else:
                lines.append(f"+ {change.target}: {setting(change.new)}{reason}")
    return "\n".join(f"  {printable(line)}" for line in lines)
