"""This is the `blockport` command. Each subcommand imports what it needs when it runs, so `--help` is quick."""

import atexit
import gc
import os
import signal
import sys
from typing import Annotated

import typer

import blockport
from blockport.cli.commands.batch import batch
from blockport.cli.commands.convert import convert
from blockport.cli.commands.diff import diff
from blockport.cli.commands.edit import edit
from blockport.cli.commands.generate import generate
from blockport.cli.commands.init import init
from blockport.cli.commands.inspect import inspect
from blockport.cli.commands.job import job
from blockport.cli.commands.migrate_config import migrate_config
from blockport.cli.commands.migrate_run import migrate_run
from blockport.cli.commands.pull import pull
from blockport.cli.commands.push import push
from blockport.cli.commands.record import record
from blockport.cli.commands.server.ready import ready
from blockport.cli.commands.server.serve import serve
from blockport.cli.commands.server.storage import storage
from blockport.cli.commands.server.token import token
from blockport.cli.commands.server.webhook import webhook
from blockport.cli.commands.server.worker import worker
from blockport.cli.commands.verify import verify
from blockport.cli.options import EXIT_REFUSED, Command

app = typer.Typer(
    name="blockport",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
for command in (
    inspect,
    convert,
    edit,
    verify,
    diff,
    record,
    migrate_config,
    migrate_run,
    batch,
    init,
    generate,
    serve,
    worker,
    ready,
    push,
    pull,
):
    app.command(cls=Command)(command)
app.add_typer(job)
app.add_typer(token)
app.add_typer(storage)
app.add_typer(webhook)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"blockport {blockport.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Move attention, SSM and hybrid language models between checkpoint formats, and prove that nothing changed.

    Exit status: 0 done, 1 a check failed or could not be made, 2 the input was refused.
    """


def _interrupt(number: int, _frame: object) -> None:
    print("\nInterrupted.", file=sys.stderr)
    raise SystemExit(128 + number)  # Unwinding the stack is what removes a partial output.


def _keep_only(name: str) -> None:
    """Drop the other commands, if one has this name. Typer would read the signature of each before it ran any."""
    if chosen := [each for each in app.registered_commands if each.callback and each.callback.__name__ == name]:
        app.registered_commands, app.registered_groups = chosen, []


def main() -> None:
    # Each of the next three lines saves about a tenth of a short command. They skip garbage collection while modules
    # load, garbage collection at exit, and pydantic's search of every installed package for plugins.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _interrupt)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    if len(sys.argv) > 1:
        _keep_only(sys.argv[1])
    try:
        app(prog_name="blockport")
    except blockport.BlockportError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(EXIT_REFUSED)
