"""`blockport convert` writes one checkpoint in another format."""

import sys
from typing import Annotated

import typer

import blockport
from blockport.cli import options
from blockport.cli.progress import progress_bars
from blockport.cli.render.conversion import render_conversion
from blockport.cli.render.text import print_json


def convert(
    source: options.Source,
    destination: options.Destination,
    to: options.To,
    verify: options.Verify = False,
    full_run: options.FullRun = False,
    reference: options.Reference = None,
    judge: options.Judge = None,
    checksums: options.Checksums = False,
    device: options.Device = "cpu",
    dtype: options.DType = None,
    max_shard_size: options.MaxShardSize = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the whole report, and write nothing.")] = False,
    overwrite: options.Overwrite = False,
    code_date: options.CodeDate = None,
    config: options.Config = None,
    keep_optimizer: options.KeepOptimizer = False,
    standalone: options.Standalone = False,
    text_only: options.TextOnly = False,
    tokenizer: options.Tokenizer = None,
    context_length: options.ContextLength = None,
    modeling_files: options.ModelingFiles = None,
    adapter: options.Adapter = None,
    as_json: options.Json = False,
) -> None:
    """Convert a checkpoint to another format."""
    try:
        with progress_bars() as progress:
            report = blockport.convert(
                source,
                destination,
                to=to,
                verify=verify,
                full_run=full_run,
                reference=reference,
                judge=judge,
                checksums=checksums,
                device=device,
                dtype=dtype,
                max_shard_size=max_shard_size,
                dry_run=dry_run,
                overwrite=overwrite,
                code_date=code_date,
                config=config,
                keep_optimizer=keep_optimizer,
                standalone=standalone,
                text_only=text_only,
                tokenizer=tokenizer,
                context_length=context_length,
                modeling_files=modeling_files,
                adapter=adapter,
                progress=progress,
            )
    except blockport.VerificationError as error:
        report = error.report
    print_json(report) if as_json else print(render_conversion(report))
    if unchecked := (verify or full_run) and not (dry_run or report.failed or report.unfinished or report.verified):
        print(
            f"The output was kept, but the logits check could not be made. {report.checks['logits'].detail} "
            "To check this output, run `blockport verify` on the source and the output.",
            file=sys.stderr,
        )
    raise typer.Exit(options.EXIT_FAILED if report.failed or report.unfinished or unchecked else 0)
