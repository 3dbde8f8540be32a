"""`blockport inspect` describes a checkpoint without reading its weights."""

import json
from typing import Annotated

import typer

import blockport
from blockport.cli.options import CodeDate, Json, Source
from blockport.cli.render.inspection import render_inspection
from blockport.cli.render.text import print_json


def inspect(
    source: Source,
    code_date: CodeDate = None,
    as_json: Json = False,
    config: Annotated[bool, typer.Option("--config", help="Print only a short native config, to edit.")] = False,
) -> None:
    """Show a checkpoint's format, era, blocks and sizes, and the targets that fit it."""
    if config:
        from blockport.converters.io.documents import dump_yaml
        from blockport.converters.operations.inspection import short_config

        settings = short_config(source, code_date=code_date)
        print(json.dumps(settings, indent=2) if as_json else dump_yaml(settings).rstrip())
        return
    report = blockport.inspect(source, code_date=code_date)
    print_json(report) if as_json else print(render_inspection(report))
