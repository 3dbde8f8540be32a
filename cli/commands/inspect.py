"""`blockport inspect` describes a checkpoint without reading its weights."""

import blockport
from blockport.cli.options import CodeDate, Json, Source
from blockport.cli.render.inspection import render_inspection
from blockport.cli.render.text import print_json


def inspect(source: Source, code_date: CodeDate = None, as_json: Json = False) -> None:
    """Show a checkpoint's format, era, blocks and sizes, and the targets that fit it."""
    report = blockport.inspect(source, code_date=code_date)
    print_json(report) if as_json else print(render_inspection(report))
