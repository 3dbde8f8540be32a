"""`blockport migrate-run` turns an old run's folder into one that Fast-LLM 0.4 resumes."""

from typing import Annotated

import typer

import blockport
from blockport.cli import options
from blockport.cli.progress import progress_bars
from blockport.cli.render.conversion import render_conversion
from blockport.cli.render.run import render_run
from blockport.cli.render.text import print_json


def migrate_run(
    old: Annotated[str, typer.Argument(metavar="OLD", help="The run's folder, with config.yaml and checkpoint/.")],
    new: Annotated[str, typer.Argument(metavar="NEW", help="The folder to create.")],
    gpus: Annotated[
        int | None, typer.Option(metavar="N", help="The number of GPUs that will train.  [default: as before]")
    ] = None,
    config: Annotated[
        str | None, typer.Option(metavar="FILE", help="The run's training config.  [default: OLD/config.yaml]")
    ] = None,
    verify: options.Verify = False,
    reference: options.Reference = None,
    judge: options.Judge = None,
    device: options.Device = "cpu",
    max_shard_size: options.MaxShardSize = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the report, and write nothing.")] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an existing NEW whole, unless a trainer has saved in it.")
    ] = False,
    code_date: options.CodeDate = None,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 1 while anything is left to do by hand.")] = False,
    as_json: options.Json = False,
) -> None:
    """Migrate a training run's config and last checkpoint, so that Fast-LLM 0.4 resumes it."""
    try:
        with progress_bars() as progress:
            report = blockport.migrate_run(
                old,
                new,
                gpus=gpus,
                config=config,
                verify=verify,
                reference=reference,
                judge=judge,
                device=device,
                max_shard_size=max_shard_size,
                dry_run=dry_run,
                overwrite=overwrite,
                code_date=code_date,
                progress=progress,
            )
    except blockport.VerificationError as error:
        print_json(error.report) if as_json else print(render_conversion(error.report))
        raise typer.Exit(options.EXIT_FAILED) from None
    print_json(report) if as_json else print(render_run(report))
    unchecked = verify and not (dry_run or report.checkpoint.verified)
    raise typer.Exit(options.EXIT_FAILED if unchecked or (strict and report.config.obsolete_keys) else 0)
