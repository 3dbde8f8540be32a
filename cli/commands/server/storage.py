"""`blockport storage` measures, checks, prunes or moves the files of the zoo that the settings name."""

import datetime
from pathlib import Path
from typing import Annotated

import typer

from blockport.cli.operating import operating
from blockport.cli.options import EXIT_FAILED, DataDir, Json
from blockport.cli.progress import progress_bars
from blockport.cli.render.text import table
from blockport.converters.core import display
from blockport.errors import UsageError

storage = typer.Typer(
    name="storage", help="Measure, check, prune or move a server's stored files.", no_args_is_help=True
)


@storage.command()
def check(
    data_dir: DataDir = None,
    jobs: Annotated[int, typer.Option(min=1, max=256, help="How many files to read at once.")] = 4,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Read every stored file and compare it with its sha256. The server can keep running."""
    from blockport.service.storage.opening import open_beside_server
    from blockport.service.zoo.maintenance.integrity import check_blobs

    with operating(data_dir) as settings, open_beside_server(settings) as data, progress_bars() as progress:
        result = check_blobs(data.database, data.blobs, jobs, progress)
    if as_json:
        print(result.model_dump_json(indent=2))
    else:
        for damage in result.damaged:
            print(f"{damage.place}: {damage.problem}", *(f"  {file}" for file in damage.files), sep="\n")
        verdict = f"{len(result.damaged):,} damaged" if result.damaged else "all match their hashes"
        print(f"Read {result.blobs:,} stored files, {display.size(result.bytes)}: {verdict}.")
        if result.damaged:
            print("To mend them, upload the same files again or restore them from a backup.")
        if result.strays:
            print("The database does not know these stored files:", *(f"  {each}" for each in result.strays), sep="\n")
            print(
                "The server removes what a crash has left once it runs again. Delete any that stay, unless the "
                "database was restored from an older backup: then restore a newer one."
            )
    if result.damaged:
        raise typer.Exit(EXIT_FAILED)


@storage.command()
def usage(data_dir: DataDir = None, as_json: Json = False) -> None:
    """Show how much each owner stores, largest first."""
    from blockport.service.access.caller import LOCAL_USER
    from blockport.service.storage.opening import open_database
    from blockport.service.zoo.maintenance.usage import storage_use

    with operating(data_dir) as settings, open_database(settings, create=False) as database:
        use = storage_use(database, settings.quotas, LOCAL_USER)
    if as_json:
        print(use.model_dump_json(indent=2))
        return
    rows = [("OWNER", "MODELS", "REVISIONS", "SIZE", "QUOTA")]
    for each in use.owners:
        quota = "" if each.quota is None else display.size(each.quota)
        rows.append((each.owner, f"{each.models:,}", f"{each.revisions:,}", display.size(each.size), quota))
    print(table(rows, indent="") if use.owners else "The zoo has no models.")


@storage.command()
def prune(
    older_than: Annotated[
        int, typer.Option(min=0, max=36_500, metavar="DAYS", help="Spare revisions that are younger than this.")
    ] = 30,
    owner: Annotated[list[str] | None, typer.Option(help="Prune only this owner's models. Repeatable.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List what would go, and delete nothing.")] = False,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Delete old revisions that have no tag. Each model's newest stays, and the server can keep running."""
    from blockport.service.storage.opening import open_beside_server
    from blockport.service.zoo.maintenance import pruning

    with operating(data_dir) as settings, open_beside_server(settings) as data:
        done = pruning.prune(data, datetime.timedelta(days=older_than), owner or (), dry_run=dry_run)
    if as_json:
        print(done.model_dump_json(indent=2))
        return
    count = f"{len(done.revisions):,} revision{'s' * (len(done.revisions) != 1)}"
    size = display.size(done.freed)
    outcome = f"Would delete {count}, and free {size}." if dry_run else f"Deleted {count}, and freed {size}."
    print(*done.revisions, outcome, sep="\n")
    if done.too_recent:
        print(f"Spared as too recent: {done.too_recent:,}. To prune those too, lower --older-than from {older_than}.")


@storage.command()
def move(
    source: Annotated[Path, typer.Argument(metavar="DATA_DIR", help="The data directory of a stopped server.")],
) -> None:
    """Copy a data directory's models, jobs and tokens into the new fleet that the settings name."""
    from blockport.service import moving
    from blockport.service.storage.bucket.fleet import open_fleet
    from blockport.service.storage.disk.embedded import open_data_dir, require_data_dir

    with operating(None) as settings:
        if not settings.is_fleet:
            raise UsageError("Name the fleet to move to, with BLOCKPORT_DATABASE_URL and BLOCKPORT_BUCKET.")
        require_data_dir(source)
        with open_data_dir(source) as old, open_fleet(settings) as fleet, progress_bars() as progress:
            models, size = moving.move(old, fleet, progress)
    print(f"Copied {models:,} models, {display.size(size)}, to {settings.bucket}. {source} has not been deleted.")
