"""These commands start a job on a server. Each has the arguments of the client's method of the same name."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any

import typer

import blockport
from blockport.cli import options
from blockport.cli.commands.job.manage import Detach, Json, attend

_REVISION = "OWNER/NAME[@REVISION]"

Source = Annotated[str, typer.Argument(metavar="SRC", help=f"A model on the server: {_REVISION}.")]
Destination = Annotated[str, typer.Argument(metavar="DST", help="The OWNER/NAME that gets the new revision.")]
Verify = Annotated[
    bool | None,
    typer.Option("--verify/--no-verify", help="Compare logits before publishing. By default a server does."),
]
Reference = Annotated[
    str | None, typer.Option(metavar="PATH", help=f"Recorded logits: a file of SRC, or {_REVISION}:PATH.")
]
Tokenizer = Annotated[str | None, typer.Option(metavar="MODEL", help="Add the tokenizer of this model on the server.")]
Patterns = list[str] | None


def _start(method: Callable[..., "blockport.RemoteJob[Any]"], arguments: Mapping[str, Any]) -> None:
    fields = dict(arguments)
    server, detach, as_json = (fields.pop(name) for name in ("server", "detach", "as_json"))
    with blockport.Client(server) as client:
        attend(method(client, **fields), detach=detach, as_json=as_json)


def convert(
    source: Source,
    destination: Destination,
    to: options.To,
    verify: Verify = None,
    full_run: options.FullRun = False,
    reference: Reference = None,
    device: options.Device = "cpu",
    dtype: options.DType = None,
    max_shard_size: options.MaxShardSize = None,
    code_date: options.CodeDate = None,
    source_config: options.Config = None,
    keep_optimizer: options.KeepOptimizer = False,
    standalone: options.Standalone = False,
    text_only: options.TextOnly = False,
    tokenizer: Tokenizer = None,
    context_length: options.ContextLength = None,
    adapter: Annotated[str | None, typer.Option(metavar="MODEL", help="Merge this LoRA adapter on the server.")] = None,
    server: options.Server = options.DEFAULT_SERVER,
    detach: Detach = False,
    as_json: Json = False,
) -> None:
    """Convert a model to another format."""
    _start(blockport.Client.convert, locals())


def edit(
    source: Source,
    destination: Destination,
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
    code_date: options.CodeDate = None,
    source_config: options.SourceConfig = None,
    text_only: options.TextOnly = False,
    standalone: options.Standalone = False,
    tokenizer: Tokenizer = None,
    context_length: options.ContextLength = None,
    server: options.Server = options.DEFAULT_SERVER,
    detach: Detach = False,
    as_json: Json = False,
) -> None:
    """Drop blocks, replace or select mixers, or resize the vocabulary."""
    _start(blockport.Client.edit, locals())


def verify(
    source: Source,
    other: Annotated[str | None, typer.Argument(metavar="[OTHER]", help="A model to compare it with.")] = None,
    reference: Reference = None,
    kernels: Annotated[bool, typer.Option("--kernels", help="Compare each fast back end with the reference.")] = False,
    full_run: options.FullRun = False,
    device: options.Device = "cpu",
    code_date: options.CodeDate = None,
    source_config: options.Config = None,
    server: options.Server = options.DEFAULT_SERVER,
    detach: Detach = False,
    as_json: Json = False,
) -> None:
    """Check a model's logits, and store the report beside it."""
    _start(blockport.Client.verify, locals())


def diff(
    first: Annotated[str, typer.Argument(metavar="A", help=f"A model on the server: {_REVISION}.")],
    second: Annotated[str, typer.Argument(metavar="B", help="Another, in any format.")],
    code_date: options.CodeDate = None,
    source_config: options.Config = None,
    text_only: options.TextOnly = False,
    server: options.Server = options.DEFAULT_SERVER,
    detach: Detach = False,
    as_json: Json = False,
) -> None:
    """List what differs between two models. It exits with 1 if anything does."""
    _start(blockport.Client.diff, locals())


def batch(
    destination: Annotated[str, typer.Option(metavar="OWNER", help="The owner that gets a model for each output.")],
    to: Annotated[str, typer.Option(metavar="FORMAT[,FORMAT...]", help="Each gets the first format that fits.")],
    models: Annotated[Patterns, typer.Argument(metavar="[MODEL]...", help=f"{_REVISION}, or 'OWNER/*'.")] = None,
    folder: Annotated[str | None, typer.Option(metavar="PATH", help="A folder of the server, for no MODEL.")] = None,
    suffix: Annotated[str | None, typer.Option(help="Add this to the name of each output.")] = None,
    include: Annotated[Patterns, typer.Option(metavar="GLOB", help="Only paths that match. Repeatable.")] = None,
    exclude: Annotated[Patterns, typer.Option(metavar="GLOB", help="No paths that match. Repeatable.")] = None,
    latest: Annotated[bool, typer.Option("--latest", help="Only the last finished step of each run.")] = False,
    include_unfinished: Annotated[
        bool, typer.Option("--include-unfinished", help="Also steps that lack an `ok` file but are whole.")
    ] = False,
    reference: Annotated[
        str | None, typer.Option(metavar="NAME", help="Each checkpoint's recorded logits. {name} stands for its name.")
    ] = None,
    verify: Verify = None,
    full_run: options.FullRun = False,
    device: options.Device = "cpu",
    dtype: options.DType = None,
    max_shard_size: options.MaxShardSize = None,
    code_date: options.CodeDate = None,
    source_config: options.Config = None,
    keep_optimizer: options.KeepOptimizer = False,
    standalone: options.Standalone = False,
    text_only: options.TextOnly = False,
    tokenizer: Tokenizer = None,
    context_length: options.ContextLength = None,
    server: options.Server = options.DEFAULT_SERVER,
    detach: Detach = False,
    as_json: Json = False,
) -> None:
    """Convert many models, or every checkpoint in a folder of the server."""
    _start(blockport.Client.batch, locals())


def import_model(
    source: Annotated[str, typer.Argument(metavar="SRC", help="A model on the Hub: hf://owner/name[@revision].")],
    destination: Destination,
    code_date: options.CodeDate = None,
    server: options.Server = options.DEFAULT_SERVER,
    detach: Detach = False,
    as_json: Json = False,
) -> None:
    """Fetch a model from the server's Hub."""
    _start(blockport.Client.import_model, locals())


def export_model(
    source: Source,
    destination: Annotated[str, typer.Argument(metavar="DST", help="A model on the Hub: hf://owner/name[@branch].")],
    private: Annotated[bool, typer.Option("--private/--public", help="Whether the model there is private.")] = True,
    message: Annotated[str | None, typer.Option("--message", "-m", help="The message of the commit.")] = None,
    server: options.Server = options.DEFAULT_SERVER,
    detach: Detach = False,
    as_json: Json = False,
) -> None:
    """Commit a model's files to the server's Hub."""
    _start(blockport.Client.export_model, locals())
