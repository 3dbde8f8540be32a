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
        str,
        typer.Argument(metavar="FILE", help="A training or dataset config, a model section or checkpoint metadata."),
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
    gpus: Annotated[
        int | None, typer.Option(metavar="N", help="The number of GPUs that will train. It keeps the tokens per step.")
    ] = None,
    pretrained: Annotated[
        str | None, typer.Option(metavar="PATH", help="The migrated checkpoint that the run starts from.")
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 1 while anything is left to do by hand.")] = False,
) -> None:
    """Rewrite a config of any era for another version, and show each change with its reason."""
    report = blockport.migrate_config(
        file, to=to, output=output, overwrite=overwrite, code_date=code_date, gpus=gpus, pretrained=pretrained
    )
    if as_json:
        print_json(report)
    else:
        if output is None:
            sys.stdout.buffer.write(report.text.encode())
            sys.stdout.flush()
        print(render_migration(report), file=sys.stderr if output is None else sys.stdout)
    if strict and report.obsolete_keys:
        raise typer.Exit(options.EXIT_FAILED)
