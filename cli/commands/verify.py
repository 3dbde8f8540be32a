from typing import Annotated

import typer

import blockport
from blockport.cli import options, render
from blockport.cli.progress import progress_bars


def verify(
    source: options.Source,
    other: Annotated[str | None, typer.Argument(metavar="[OTHER]", help="A checkpoint to compare it with.")] = None,
    reference: Annotated[
        str | None, typer.Option(metavar="FILE", help="A safetensors file with `input_ids` and recorded `logits`.")
    ] = None,
    device: options.Device = "cpu",
    kernels: Annotated[
        bool, typer.Option("--kernels", help="Compare each fast back end with the reference, and time it.")
    ] = False,
    code_date: options.CodeDate = None,
    as_json: options.Json = False,
) -> None:
    """Check that a checkpoint computes the same logits as another, as transformers, or as recorded ones.

    It exits with 1 if a check failed, or if one that was asked for could not be made.
    """
    with progress_bars() as progress:
        report = blockport.verify(
            source, other, reference=reference, device=device, kernels=kernels, code_date=code_date, progress=progress
        )
    if as_json:
        render.print_json(report)
    else:
        lines = [*render.checks(report), *render.remarks(report.notes, report.warnings)]
        if report.unfinished and not report.failed:
            lines += ["", f"Unfinished: {' and '.join(report.unfinished)} did not run. Follow the advice above."]
        print("\n".join(lines).lstrip("\n"))
    raise typer.Exit(options.EXIT_FAILED if report.failed or report.unfinished else 0)
