"""`blockport inspect` describes a checkpoint without reading its weights."""

import json
from typing import Annotated

import typer

import blockport
from blockport.cli.options import CodeDate, Json, Source, SourceConfig, TextOnly
from blockport.cli.render.inspection import render_inspection
from blockport.cli.render.text import print_json
from blockport.errors import UsageError


def inspect(
    source: Source,
    file: Annotated[str | None, typer.Argument(hidden=True)] = None,
    code_date: CodeDate = None,
    text_only: TextOnly = False,
    source_config: SourceConfig = None,
    as_json: Json = False,
    config: Annotated[bool, typer.Option("--config", help="Print only a short native config, to edit.")] = False,
) -> None:
    """Show a checkpoint's format, era, blocks and sizes, and the targets that fit it."""
    if file is not None:  # `SRC --config FILE` means what it does in the other commands.
        if not config or source_config:
            raise UsageError(f"There is one argument too many, {file}. Name one checkpoint.")
        config, source_config = False, file
    if config:
        from blockport.converters.io.documents import dump_yaml
        from blockport.converters.operations.inspection import short_config

        settings = short_config(source, code_date=code_date, config=source_config, text_only=text_only)
        print(json.dumps(settings, indent=2) if as_json else dump_yaml(settings).rstrip())
        return
    report = blockport.inspect(source, code_date=code_date, config=source_config, text_only=text_only)
    print_json(report) if as_json else print(render_inspection(report))
