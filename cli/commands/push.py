"""`blockport push` uploads a checkpoint to a server."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

import blockport
from blockport.cli import options
from blockport.cli.progress import progress_bars
from blockport.cli.render.text import print_json, printable
from blockport.converters.core import display


def push(
    source: Annotated[Path, typer.Argument(metavar="SRC", help="A checkpoint folder in any readable format.")],
    model: Annotated[str, typer.Argument(metavar="OWNER/NAME", help="The model that gets the new revision.")],
    server: options.Server = options.DEFAULT_SERVER,
    message: Annotated[str | None, typer.Option("--message", "-m", help="A note to store with the revision.")] = None,
    code_date: options.CodeDate = None,
    config: options.Config = None,
    parent: Annotated[
        str | None,
        typer.Option(metavar="REVISION", help="The id that SRC was pulled from. A card edited since is not replaced."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Upload a checkpoint to a server. Run it again to resume."""
    with blockport.Client(server) as client, progress_bars() as progress:
        done = client.push(
            source, model, message=message, code_date=code_date, config=config, parent=parent, progress=progress
        )
    for warning in done.revision.warnings:
        print(f"warning: {printable(warning)}", file=sys.stderr)
    if done.kept_card:
        print(f"note: {model} keeps the card that it had, as README.md.", file=sys.stderr)
    if done.revision.lineage is None and _has_verified_report(source):
        print(
            "note: The folder's report gives no evidence, since it does not list the hashes of exactly these files. "
            "Convert with --checksums, and push the output unchanged.",
            file=sys.stderr,
        )
    if as_json:
        print_json(done.revision)
    else:
        print(
            f"Pushed {done.revision.reference}: sent {display.size(done.moved)} of {display.size(done.revision.size)}."
        )
        whose = ", reported by the uploader" if done.revision.reported_by_uploader else ""
        if done.revision.lineage is not None:
            print(f"Evidence: {done.revision.evidence}{whose}. It was converted from {done.revision.lineage.source}.")


def _has_verified_report(folder: Path) -> bool:
    from blockport.converters.core.report import REPORT_FILE, ConversionReport

    with suppress(OSError, ValueError):
        return ConversionReport.model_validate_json((folder / REPORT_FILE).read_bytes()).verified
    return False
