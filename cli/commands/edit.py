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
    drop_blocks: Annotated[
        list[str] | None, typer.Option(metavar="BLOCKS", help="Remove these blocks, such as 3,7-9.")
    ] = None,
    replace: Annotated[
        list[str] | None, typer.Option(metavar="BLOCKS=TYPE", help="Give blocks another mixer, as in 1,3=mamba_2.")
    ] = None,
    select: Annotated[
        list[str] | None, typer.Option(metavar="BLOCKS=NAME", help="Keep one mixer of stochastic blocks: 0-5=gdn.")
    ] = None,
    vocab_size: Annotated[int | None, typer.Option(metavar="N", help="Pad or trim the vocabulary.")] = None,
    config: Annotated[
        str | None, typer.Option(metavar="FILE", help="Build this model. `inspect --config` prints one to start from.")
    ] = None,
    derive: Annotated[bool, typer.Option(help="Start a new mixer from the attention that it replaces.")] = True,
    seed: Annotated[int, typer.Option(metavar="N", help="The same seed gives the same new weights.")] = 0,
    check: Annotated[bool, typer.Option(help="Compare untouched blocks, and measure how far the logits moved.")] = True,
    device: options.Device = "cpu",
    dtype: options.DType = None,
    max_shard_size: options.MaxShardSize = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the whole report, and write nothing.")] = False,
    overwrite: options.Overwrite = False,
    code_date: options.CodeDate = None,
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
