from typing import Annotated

import typer

import blockport
from blockport.cli import options, render
from blockport.cli.progress import progress_bars
from blockport.converters.core import display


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
    if as_json:
        render.print_json(report)
    else:
        written = f"{len(report.tensor_moves)} tensors, {display.size(sum(report.files.values()))}"
        print(
            "\n".join(
                [
                    f"Wrote {report.destination} ({report.target}): {written}.",
                    *render.section("Removed by --overwrite", [(name,) for name in report.replaced]),
                    *render.remarks(report.notes, report.warnings),
                ]
            )
        )
