"""This module renders the report of `migrate-run`, which ends with the command to launch."""

from typing import TYPE_CHECKING

from blockport.cli.render.checks import check_sections
from blockport.cli.render.migration import config_changes
from blockport.cli.render.text import describe_origin, printable, remarks, section
from blockport.converters.core.display import size

if TYPE_CHECKING:
    from blockport.converters.operations.runs.report import RunReport


def render_run(report: "RunReport") -> str:
    checkpoint, config = report.checkpoint, report.config
    lines = [f"{checkpoint.source.path} ({describe_origin(checkpoint.source)}) -> {checkpoint.destination}"]
    lines += [f"{config.source.path} -> {report.config_file}", "", config_changes(config.changes)]
    title = "--overwrite would remove" if report.dry_run else "Removed by --overwrite"
    lines += section(title, [(name,) for name in checkpoint.replaced])
    lines += [*check_sections(checkpoint), *remarks(report.notes, report.warnings)]
    lines += section("Left to do by hand", list(config.obsolete_keys.items()))

    total = size(sum(checkpoint.files.values()))
    done = f"Dry run: {total} would be written." if report.dry_run else f"Wrote {total}, and blockport_run.json."
    first = "Do what is left by hand. Then, to" if config.obsolete_keys else "To"
    nodes = " on each node" * ("--nnodes" in report.command)
    lines += ["", f"{done} {first} resume after step {report.step} in Fast-LLM 0.4, run this{nodes}:"]
    return "\n".join([*lines, "", f"  {printable(report.command)}"])
