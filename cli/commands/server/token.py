"""`blockport token` manages tokens in the database itself, whether or not a server is running."""

import enum
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from blockport.cli.operating import operating
from blockport.cli.options import DataDir
from blockport.cli.render.text import table
from blockport.errors import UsageError

if TYPE_CHECKING:
    from blockport.service.access.tokens import Tokens

token = typer.Typer(name="token", help="Create, list and revoke a server's tokens.", no_args_is_help=True)


class Rights(enum.StrEnum):
    read = "read"
    write = "write"
    admin = "admin"


@contextmanager
def _tokens(data_dir: Path | None, *, create: bool = False) -> Iterator["Tokens"]:
    from blockport.service.access.tokens import Tokens
    from blockport.service.storage.opening import open_database

    with operating(data_dir) as settings, open_database(settings, create=create) as database:
        yield Tokens(database)


@token.command()
def create(
    name: Annotated[str, typer.Argument(help="Who or what will use it.")],
    rights: Annotated[Rights, typer.Option(help="`write` adds uploads and jobs, `admin` deleting.")] = Rights.read,
    owner: Annotated[list[str] | None, typer.Option(help="An owner whose models it may use. Repeatable.")] = None,
    all_owners: Annotated[bool, typer.Option("--all-owners", help="Give access to every owner's models.")] = False,
    data_dir: DataDir = None,
) -> None:
    """Print a new token, alone on standard output. From then on the server asks everyone for a token."""
    if bool(owner) == all_owners:
        raise UsageError("Say whose models the token reaches: either --owner NAME, once or more, or --all-owners.")
    with _tokens(data_dir, create=True) as tokens:
        made, secret = tokens.create(name, rights.value, owner or None)
        print(f"Made token {made.id} in {tokens.database}. It cannot be shown again.", file=sys.stderr)
    print(secret)


@token.command("list")
def list_tokens(
    data_dir: DataDir = None, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False
) -> None:
    """List the tokens, without their secrets."""
    with _tokens(data_dir) as tokens:
        found = tokens.all()
    if as_json:
        print(json.dumps([each.model_dump(mode="json") for each in found], indent=2))
        return
    rows = [("ID", "NAME", "RIGHTS", "OWNERS", "CREATED", "REVOKED")]
    for each in found:
        owners = "*" if each.owners is None else ",".join(each.owners)
        revoked = str(each.revoked_at.date()) if each.revoked_at else ""
        rows.append((each.id, each.name, each.rights, owners, str(each.created_at.date()), revoked))
    print(table(rows, indent="") if found else "No tokens have been made.")


@token.command()
def revoke(
    token_id: Annotated[str, typer.Argument(metavar="ID", help="The id that `blockport token list` shows.")],
    data_dir: DataDir = None,
) -> None:
    """Revoke a token at once, and the upload URLs signed for it."""
    with _tokens(data_dir) as tokens:
        revoked = tokens.revoke(token_id)
    print(f"Revoked token {revoked.id} ({revoked.name}).")
