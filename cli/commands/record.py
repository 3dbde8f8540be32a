"""`blockport record` makes a reference file with the code that a checkpoint belongs to."""

from typing import Annotated

import typer

import blockport
from blockport.cli import options
from blockport.cli.render.text import print_json
from blockport.errors import UsageError


def record(
    source: Annotated[
        str | None, typer.Argument(metavar="SRC", help="A checkpoint folder, or hf://owner/name[@revision].")
    ] = None,
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", help="The safetensors file to write.")
    ] = None,
    python: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="The interpreter that has Fast-LLM or transformers.  [default: this one]"),
    ] = None,
    print_script: Annotated[
        bool, typer.Option("--print-script", help="Print the script and run nothing. SRC and -o are then optional.")
    ] = False,
    device: Annotated[str | None, typer.Option(metavar="D", help="cpu or cuda.  [default: a GPU, if found]")] = None,
    dtype: Annotated[
        str | None, typer.Option(metavar="D", help="float32, bfloat16 or float16.  [default: float32, if it works]")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an existing file.")] = False,
    code_date: options.CodeDate = None,
    as_json: options.Json = False,
) -> None:
    """Record a checkpoint's logits with its own code, Fast-LLM or transformers, for --reference."""
    if print_script:
        if python or as_json:
            raise UsageError("--print-script runs nothing and prints no report. Leave out --python and --json.")
        print(blockport.recording_script(source, output, device=device, dtype=dtype, code_date=code_date), end="")
        return
    if source is None or output is None:
        raise UsageError("A recording needs a checkpoint and a file to write. Run `blockport record SRC -o FILE`.")
    report = blockport.record(
        source, output, python=python, device=device, dtype=dtype, overwrite=overwrite, code_date=code_date
    )
    ran = f"{report.code} {report.version} ran {report.inputs} on {report.device} in {report.dtype}"
    print_json(report) if as_json else print(f"Wrote {report.output}: {ran}.")
