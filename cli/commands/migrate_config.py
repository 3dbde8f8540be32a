"""`blockport migrate-config` rewrites a config for another version."""

import sys
from typing import Annotated

import typer

import blockport
from blockport.cli import options
from blockport.cli.render.migration import render_migration
from blockport.cli.render.text import print_json


def migrate_config(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="A training config, a model section or checkpoint metadata.")
    ],
    to: Annotated[
        str, typer.Option(metavar="FORMAT", help="blockport, fast-llm (0.4), fast-llm-0.3 or fast-llm-0.2-split.")
    ],
    output: Annotated[
        str | None, typer.Option("-o", "--output", metavar="OUT", help="Write to this file, not to standard output.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an existing OUT.")] = False,
    code_date: options.CodeDate = None,
    as_json: options.Json = False,
) -> None:
    """Rewrite a config of any era for another version, and show each change with its reason."""
    report = blockport.migrate_config(file, to=to, output=output, overwrite=overwrite, code_date=code_date)
    if as_json:
        print_json(report)
        return
    if output is None:
        sys.stdout.buffer.write(report.text.encode())
        sys.stdout.flush()
    print(render_migration(report), file=sys.stderr if output is None else sys.stdout)
