"""`blockport pull` downloads a revision from a server."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import blockport
from blockport.cli import options
from blockport.cli.progress import progress_bars
from blockport.cli.render.text import print_json
from blockport.converters.core import display


def pull(
    reference: Annotated[str, typer.Argument(metavar="OWNER/NAME[@REVISION]", help="By default its newest revision.")],
    destination: Annotated[Path, typer.Argument(metavar="DST", help="The folder for its files.")],
    server: options.Server = options.DEFAULT_SERVER,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace files that differ.")] = False,
    as_json: options.Json = False,
) -> None:
    """Download a revision from a server. Run it again to resume."""
    with blockport.Client(server) as client, progress_bars() as progress:
        done = client.pull(reference, destination, overwrite=overwrite, progress=progress)
    revision = done.revision
    if done.replaced:
        print(f"Replaced by --overwrite: {_listed(done.replaced)}.", file=sys.stderr)
    if done.others:
        print(f"warning: {destination} also holds {_listed(done.others)}, which the revision lacks.", file=sys.stderr)
    if as_json:
        print_json(revision)
    else:
        print(f"Pulled {revision.reference}: fetched {display.size(done.moved)} of {display.size(revision.size)}.")


def _listed(names: tuple[str, ...]) -> str:
    return ", ".join(map(repr, names[:5])) + (" and more" if len(names) > 5 else "")
