"""`blockport webhook` manages webhooks in the database itself, whether or not a server is running."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from blockport.cli.operating import operating
from blockport.cli.options import DataDir, Json
from blockport.cli.render.text import table

if TYPE_CHECKING:
    from blockport.service.changes.webhooks import Webhooks

webhook = typer.Typer(
    name="webhook", help="Have a server tell other programs of ended jobs and new revisions.", no_args_is_help=True
)


@contextmanager
def _webhooks(data_dir: Path | None, *, create: bool = False) -> Iterator["Webhooks"]:
    from blockport.service.changes.webhooks import Webhooks
    from blockport.service.storage.opening import open_database

    with operating(data_dir) as settings, open_database(settings, create=create) as database:
        yield Webhooks(database)


@webhook.command()
def add(
    url: Annotated[str, typer.Argument(help="Where to POST the messages.")],
    owner: Annotated[list[str] | None, typer.Option(help="Tell only of this owner. Repeatable.")] = None,
    data_dir: DataDir = None,
) -> None:
    """Add a webhook, and print the secret that signs its messages, alone on standard output."""
    with _webhooks(data_dir, create=True) as webhooks:
        webhook_id, secret = webhooks.add(url, owner or None)
        print(f"Added webhook {webhook_id} to {webhooks.database}. Give its receiver this secret.", file=sys.stderr)
    print(secret)


@webhook.command("list")
def list_webhooks(data_dir: DataDir = None, as_json: Json = False) -> None:
    """List the webhooks, and the messages that have yet to reach them."""
    with _webhooks(data_dir) as webhooks:
        found = webhooks.all()
    if as_json:
        print(json.dumps([each.model_dump(mode="json") for each in found], indent=2))
        return
    rows = [("ID", "URL", "OWNERS", "WAITING", "ERROR")]
    rows += [(each.id, each.url, ",".join(each.owners or "*"), f"{each.waiting:,}", each.error or "") for each in found]
    print(table(rows, indent="") if found else "No webhooks have been added.")


@webhook.command()
def remove(
    webhook_id: Annotated[str, typer.Argument(metavar="ID", help="The id that `blockport webhook list` shows.")],
    data_dir: DataDir = None,
) -> None:
    """Remove a webhook, with the messages that have yet to reach it."""
    with _webhooks(data_dir) as webhooks:
        webhooks.remove(webhook_id)
    print(f"Removed webhook {webhook_id}.")
