"""`blockport job` starts, lists, follows and cancels the jobs of a server."""

from collections.abc import Callable

import typer

from blockport.cli.commands.job import manage, start
from blockport.cli.options import Command

job = typer.Typer(
    name="job",
    no_args_is_help=True,
    help="Start, list, follow and cancel a server's jobs.\n\n"
    "A command that starts a job follows it to its end, and exits with 1 unless it succeeds. "
    "Ctrl-C leaves the job running.",
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "convert": start.convert,
    "edit": start.edit,
    "verify": start.verify,
    "diff": start.diff,
    "batch": start.batch,
    "import": start.import_model,
    "export": start.export_model,
    "list": manage.list_jobs,
    "follow": manage.follow,
    "cancel": manage.cancel,
    "retry": manage.retry,
}
for _name, _command in _COMMANDS.items():
    job.command(_name, cls=Command)(_command)
