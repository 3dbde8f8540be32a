"""`blockport init` writes a checkpoint with fresh random weights."""

from typing import Annotated

import typer

import blockport
from blockport.cli import options
from blockport.cli.progress import progress_bars
from blockport.cli.render.conversion import render_init
from blockport.cli.render.text import print_json


def init(
    config: Annotated[str, typer.Argument(metavar="CONFIG", help="A native config, in YAML or JSON.")],
    destination: options.Destination,
    seed: Annotated[int, typer.Option(metavar="N", help="The same seed gives the same bytes.")] = 0,
    to: options.To = "blockport",
    dtype: options.DType = None,
    max_shard_size: options.MaxShardSize = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Write a freshly initialised checkpoint for a config."""
    with progress_bars() as progress:
        report = blockport.init(
            config,
            destination,
            seed=seed,
            to=to,
            dtype=dtype,
            max_shard_size=max_shard_size,
            overwrite=overwrite,
            progress=progress,
        )
    print_json(report) if as_json else print(render_init(report))
