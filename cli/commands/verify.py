"""`blockport verify` compares a checkpoint's logits with a reference."""

from typing import Annotated

import typer

import blockport
from blockport.cli import options
from blockport.cli.progress import progress_bars
from blockport.cli.render.checks import render_verification
from blockport.cli.render.text import print_json


def verify(
    source: options.Source,
    other: Annotated[str | None, typer.Argument(metavar="[OTHER]", help="A checkpoint to compare it with.")] = None,
    reference: options.Reference = None,
    judge: Annotated[
        str | None,
        typer.Option(metavar="PYTHON", help="Run the last checkpoint with its own code, in this interpreter."),
    ] = None,
    device: options.Device = "cpu",
    kernels: Annotated[
        bool, typer.Option("--kernels", help="Compare each fast back end with the reference, and time it.")
    ] = False,
    full_run: options.FullRun = False,
    checksums: options.Checksums = False,
    code_date: options.CodeDate = None,
    config: options.Config = None,
    adapter: options.Adapter = None,
    text_only: options.TextOnly = False,
    as_json: options.Json = False,
) -> None:
    """Check that a checkpoint computes the same logits as another, as its own code, or as recorded ones.

    It exits with 1 if a check failed, or if one that was asked for could not be made.
    """
    with progress_bars() as progress:
        report = blockport.verify(
            source,
            other,
            reference=reference,
            judge=judge,
            device=device,
            kernels=kernels,
            full_run=full_run,
            checksums=checksums,
            code_date=code_date,
            config=config,
            adapter=adapter,
            text_only=text_only,
            progress=progress,
        )
    print_json(report) if as_json else print(render_verification(report))
    raise typer.Exit(options.EXIT_FAILED if report.failed or report.unfinished else 0)
