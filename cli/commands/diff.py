"""`blockport diff` lists what differs between two checkpoints."""

from typing import Annotated

import typer

import blockport
from blockport.cli import options
from blockport.cli.progress import progress_bars
from blockport.cli.render.diff import render_diff
from blockport.cli.render.text import print_json


def diff(
    first: Annotated[str, typer.Argument(metavar="A", help="A checkpoint folder, or hf://owner/name[@revision].")],
    second: Annotated[str, typer.Argument(metavar="B", help="Another, in any format.")],
    everything: Annotated[
        bool, typer.Option("--all", help="List each tensor and training setting, where there are many.")
    ] = False,
    code_date: options.CodeDate = None,
    config: options.Config = None,
    text_only: options.TextOnly = False,
    as_json: options.Json = False,
) -> None:
    """List the settings and tensors that differ between two checkpoints, and by how much.

    It exits with 1 if they differ, and with 0 if they are one model, however each is stored.
    """
    with progress_bars() as progress:
        report = blockport.diff(
            first, second, code_date=code_date, config=config, text_only=text_only, progress=progress
        )
    print_json(report) if as_json else print(render_diff(report, everything=everything))
    raise typer.Exit(options.EXIT_FAILED if report.differs else 0)
