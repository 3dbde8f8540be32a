"""`blockport push` uploads a checkpoint to a server."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from blockport.cli import options
from blockport.cli.progress import progress_bars
from blockport.cli.render.text import print_json
from blockport.converters.core import display


def push(
    source: Annotated[Path, typer.Argument(metavar="SRC", help="A checkpoint folder in any readable format.")],
    model: Annotated[str, typer.Argument(metavar="OWNER/NAME", help="The model that gets the new revision.")],
    server: options.Server = options.DEFAULT_SERVER,
    message: Annotated[str | None, typer.Option("--message", "-m", help="A note to store with the revision.")] = None,
    code_date: options.CodeDate = None,
    parent: Annotated[
        str | None,
        typer.Option(metavar="REVISION", help="The id that SRC was pulled from. A card edited since is not replaced."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Upload a checkpoint to a server. Run it again to resume."""
    from blockport.converters.core.options import ReadOptions
    from blockport.service.client import transfer
    from blockport.service.client.connection import Client
    from blockport.service.zoo.names import ModelName

    name, reading = ModelName.parse(model), ReadOptions.parse(code_date=code_date)
    with Client(server, os.environ.get(options.TOKEN_VARIABLE)) as client, progress_bars() as progress:
        done = transfer.push(client, source, name, options=reading, message=message, parent=parent, progress=progress)
    if done.kept_card:
        print(f"note: {name} keeps the card that it had, as README.md.", file=sys.stderr)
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
