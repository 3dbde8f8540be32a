"""`blockport batch` converts every checkpoint under a folder, here or on a server."""

import os
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from blockport.cli import options
from blockport.cli.progress import progress_bars
from blockport.cli.render.batch import render_batch
from blockport.cli.render.text import print_json
from blockport.errors import UsageError, require_torch

Patterns = list[str] | None


def batch(
    root: Annotated[str, typer.Argument(metavar="ROOT", help="The folder to search.")],
    out: Annotated[str, typer.Argument(metavar="OUT", help="The folder in which to mirror it.")],
    to: Annotated[
        str,
        typer.Option(
            "--to",
            metavar="FORMAT[,FORMAT...]",
            help="The format to write, as for convert. Of several, each checkpoint gets the first that fits.",
        ),
    ],
    jobs: Annotated[
        int | None, typer.Option(metavar="N", help="How many at a time.  [default: the cores, up to 4]")
    ] = None,
    verify: options.Verify = False,
    full_run: options.FullRun = False,
    reference: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Compare each with the recording of this name, in its folder or next to it. "
            "{name} stands for the folder's name.",
        ),
    ] = None,
    judge: options.Judge = None,
    checksums: options.Checksums = False,
    include: Annotated[Patterns, typer.Option(metavar="GLOB", help="Only paths that match. May be repeated.")] = None,
    exclude: Annotated[Patterns, typer.Option(metavar="GLOB", help="No paths that match. May be repeated.")] = None,
    latest: Annotated[bool, typer.Option("--latest", help="Only the last finished step of each run.")] = False,
    include_unfinished: Annotated[
        bool, typer.Option("--include-unfinished", help="Also steps that lack an `ok` file but are whole.")
    ] = False,
    configs: Annotated[bool, typer.Option("--configs", help="Also migrate the config of each training run.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List what there is and what would convert.")] = False,
    dtype: options.DType = None,
    max_shard_size: options.MaxShardSize = None,
    keep_optimizer: options.KeepOptimizer = False,
    standalone: options.Standalone = False,
    text_only: options.TextOnly = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace outputs that no batch wrote.")] = False,
    code_date: Annotated[
        Patterns,
        typer.Option(
            metavar="[GLOB=]YYYY-MM-DD",
            help="The date of the Fast-LLM commit that wrote the matching runs, or all. May be repeated.",
        ),
    ] = None,
    config: options.Config = None,
    server: Annotated[
        str | None,
        typer.Option(metavar="URL", help=f"Convert on this server. Its token is read from {options.TOKEN_VARIABLE}."),
    ] = None,
    owner: Annotated[str, typer.Option(metavar="NAME", help="The owner of the models that --server stores.")] = "batch",
    as_json: options.Json = False,
) -> None:
    """Convert every checkpoint under a folder. A rerun skips what is finished and unchanged."""
    from blockport.converters.formats.reading import config_document
    from blockport.converters.operations.batch.run import run_batch
    from blockport.converters.operations.batch.selection import Selection
    from blockport.converters.operations.batch.targets import parse_targets
    from blockport.converters.operations.options import ConvertOptions

    if judge is not None and server is not None:
        raise UsageError("A server's judges are named by its operator, in BLOCKPORT_JUDGES. Leave out --judge.")
    verify = verify or full_run or reference is not None or judge is not None
    dates = {pattern or "*": day for pattern, _, day in (entry.rpartition("=") for entry in code_date or ())}
    targets = parse_targets(to)
    settings = ConvertOptions.parse(
        to=targets[0],
        verify=verify,
        full_run=full_run,
        dtype=dtype,
        max_shard_size=max_shard_size,
        keep_optimizer=keep_optimizer,
        standalone=standalone,
        text_only=text_only,
        source_config=config_document(config),
    )
    selection = Selection.of(include or (), exclude or (), latest, dates, include_unfinished)
    with progress_bars() as progress, ExitStack() as stack:
        converter = None
        if server is not None and not dry_run:
            from blockport.service.client.batch import connect

            converter = stack.enter_context(connect(server, os.environ.get(options.TOKEN_VARIABLE), owner))
        elif (full_run or reference or judge) and not dry_run:
            require_torch("Verifying")
        report = run_batch(
            Path(root),
            Path(out),
            settings,
            targets,
            selection,
            configs=configs,
            config_file=None if config is None else Path(config),
            reference=reference,
            judge=judge,
            checksums=checksums,
            jobs=jobs,
            dry_run=dry_run,
            overwrite=overwrite,
            progress=progress,
            converter=converter,
        )
    print_json(report) if as_json else print(render_batch(report))
    if dry_run:
        return
    unchecked = [item.path for item in report.items if verify and item.status == "converted" and not item.verified]
    for path in unchecked:
        print(
            f"{path}: its output was kept, but the logits check could not be made. "
            "Follow the advice in the output's blockport_report.json, and run the batch again.",
            file=sys.stderr,
        )
    raise typer.Exit(options.EXIT_FAILED if report.failed or unchecked else 0)
