"""Several commands share these arguments, options and exit statuses."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

EXIT_FAILED = 1
EXIT_REFUSED = 2
DEFAULT_SERVER = "http://127.0.0.1:8000"
TOKEN_VARIABLE = "BLOCKPORT_TOKEN"

_TO = "The format to write."


class Command(TyperCommand):
    """This command lists the targets in the help of `--to`. That loads plugins, so it waits until help is shown."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for option in self.params:
            if isinstance(option, TyperOption) and option.help == _TO:
                from blockport.converters.formats.registry import targets_for_help

                option.help = f"The format to write: {targets_for_help()}."
        super().format_options(ctx, formatter)


Source = Annotated[str, typer.Argument(metavar="SRC", help="A checkpoint folder, or hf://owner/name[@revision].")]
Destination = Annotated[str, typer.Argument(metavar="DST", help="The folder to create.")]
To = Annotated[str, typer.Option("--to", metavar="FORMAT", help=_TO)]
Verify = Annotated[bool, typer.Option("--verify", help="Compare the logits of source and output before publishing.")]
FullRun = Annotated[bool, typer.Option("--full-run", help="Verify by running every sublayer, even the identical ones.")]
Checksums = Annotated[
    bool, typer.Option("--checksums", help="List each file's sha256 in the report, which ties it to those files.")
]
Reference = Annotated[
    str | None,
    typer.Option("--reference", metavar="FILE", help="Compare with these logits of SRC, as `record` writes them."),
]
Judge = Annotated[
    str | None,
    typer.Option(
        "--judge", metavar="PYTHON", help="Load and run the output with Fast-LLM or transformers in this interpreter."
    ),
]
DType = Annotated[
    str | None, typer.Option("--dtype", metavar="D", help="Cast the weights to float32, bfloat16 or float16.")
]
MaxShardSize = Annotated[
    str | None,
    typer.Option(
        "--max-shard-size", metavar="S", help="The largest weight file, with a unit or in bytes.  [default: 5GB]"
    ),
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an existing destination whole.")]
KeepOptimizer = Annotated[bool, typer.Option("--keep-optimizer", help="Carry Adam moments and the step count.")]
TextOnly = Annotated[bool, typer.Option("--text-only", help="Take the language model out of a vision-language model.")]
Standalone = Annotated[
    bool, typer.Option("--standalone", help="For hf and blockport, add the code that runs without blockport.")
]
Tokenizer = Annotated[
    str | None, typer.Option("--tokenizer", metavar="SRC", help="Add the tokenizer of this folder or Hub model.")
]
Adapter = Annotated[
    str | None,
    typer.Option("--adapter", metavar="SRC", help="Merge the PEFT LoRA adapter of this folder or Hub model."),
]
ContextLength = Annotated[
    int | None, typer.Option("--context-length", metavar="N", help="Record the length that the model was trained on.")
]
ModelingFiles = Annotated[
    str | None, typer.Option("--modeling-files", metavar="SRC", help="Add the .py files that an Apriel type needs.")
]
CodeDate = Annotated[
    str | None,
    typer.Option(
        "--code-date",
        metavar="YYYY-MM-DD",
        help="The date of the Fast-LLM commit that wrote the source, for files that cannot tell.",
    ),
]
DropBlocks = Annotated[list[str] | None, typer.Option(metavar="BLOCKS", help="Remove these blocks, such as 3,7-9.")]
Replace = Annotated[
    list[str] | None, typer.Option(metavar="BLOCKS=TYPE", help="Give blocks another mixer, as in 1,3=mamba_2.")
]
Select = Annotated[
    list[str] | None, typer.Option(metavar="BLOCKS=NAME", help="Keep one mixer of stochastic blocks: 0-5=gdn.")
]
VocabSize = Annotated[int | None, typer.Option(metavar="N", help="Pad or trim the vocabulary.")]
EditConfig = Annotated[
    str | None, typer.Option(metavar="FILE", help="Build this model. `inspect --config` prints one to start from.")
]
Derive = Annotated[bool, typer.Option(help="Start a new mixer from the attention that it replaces.")]
EditSeed = Annotated[int, typer.Option(metavar="N", help="The same seed gives the same new weights.")]
EditCheck = Annotated[bool, typer.Option(help="Compare untouched blocks, and measure how far the logits moved.")]
_CONFIG = "A Hugging Face or native config, for weights that store no architecture."
Config = Annotated[str | None, typer.Option("--config", metavar="FILE", help=_CONFIG)]
SourceConfig = Annotated[str | None, typer.Option("--source-config", metavar="FILE", help=_CONFIG)]
"""This is `--config` in a command where that flag has another meaning."""
Device = Annotated[str, typer.Option("--device", metavar="D", help="cpu, cuda or cuda:N.")]
Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON, alone on standard output.")]
Server = Annotated[
    str,
    typer.Option(
        "--server",
        metavar="URL",
        envvar="BLOCKPORT_SERVER",
        help=f"The service. Its token is read from {TOKEN_VARIABLE}.",
    ),
]
DataDir = Annotated[
    Path | None, typer.Option(help="Where models, jobs and tokens are kept.", show_default="./blockport-data")
]
