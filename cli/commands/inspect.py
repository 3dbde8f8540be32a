import blockport
from blockport.cli import render
from blockport.cli.options import CodeDate, Json, Source


def inspect(source: Source, code_date: CodeDate = None, as_json: Json = False) -> None:
    """Show a checkpoint's format, era, blocks and sizes, and the targets that fit it."""
    report = blockport.inspect(source, code_date=code_date)
    render.print_json(report) if as_json else print(render.inspection(report))
