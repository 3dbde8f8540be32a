"""`blockport edit` writes a checkpoint with fewer blocks, other mixers or another vocabulary."""

from typing import Annotated

import typer

import blockport
from blockport.cli import options
from blockport.cli.progress import progress_bars
from blockport.cli.render.conversion import render_conversion
from blockport.cli.render.text import print_json


def edit(
    source: options.Source,
    destination: options.Destination,
    to: options.To = "blockport",
    drop_blocks: options.DropBlocks = None,
    replace: options.Replace = None,
    select: options.Select = None,
    vocab_size: options.VocabSize = None,
    config: options.EditConfig = None,
    derive: options.Derive = True,
    seed: options.EditSeed = 0,
    check: options.EditCheck = True,
    device: options.Device = "cpu",
    dtype: options.DType = None,
    max_shard_size: options.MaxShardSize = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the whole report, and write nothing.")] = False,
    overwrite: options.Overwrite = False,
    code_date: options.CodeDate = None,
    source_config: options.SourceConfig = None,
    text_only: options.TextOnly = False,
    standalone: options.Standalone = False,
    checksums: options.Checksums = False,
    tokenizer: options.Tokenizer = None,
    context_length: options.ContextLength = None,
    modeling_files: options.ModelingFiles = None,
    as_json: options.Json = False,
) -> None:
    """Drop blocks, replace or select mixers, or resize the vocabulary.

    Blocks are counted from 0 in the source. The options that name blocks may be repeated and combined.
    """
    try:
        with progress_bars() as progress:
            report = blockport.edit(
                source,
                destination,
                to=to,
                drop_blocks=",".join(drop_blocks) if drop_blocks else None,
                replace=replace,
                select=select,
                vocab_size=vocab_size,
                config=config,
                derive=derive,
                seed=seed,
                check=check,
                device=device,
                dtype=dtype,
                max_shard_size=max_shard_size,
                dry_run=dry_run,
                overwrite=overwrite,
                code_date=code_date,
                source_config=source_config,
                text_only=text_only,
                standalone=standalone,
                checksums=checksums,
                tokenizer=tokenizer,
                context_length=context_length,
                modeling_files=modeling_files,
                progress=progress,
            )
    except blockport.VerificationError as error:
        report = error.report
    print_json(report) if as_json else print(render_conversion(report))
    raise typer.Exit(options.EXIT_FAILED if report.failed else 0)
