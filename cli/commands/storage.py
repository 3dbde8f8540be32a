"""`blockport storage` checks or moves the files of the data directory or the fleet that the settings name."""

from pathlib import Path
from typing import Annotated

import typer

from blockport.cli.options import EXIT_FAILED, DataDir
from blockport.cli.progress import progress_bars
from blockport.converters.core import display
from blockport.errors import UsageError

storage = typer.Typer(
    name="storage", help="Check a server's stored files, or move them to a fleet.", no_args_is_help=True
)


@storage.command()
def check(
    data_dir: DataDir = None,
    jobs: Annotated[int, typer.Option(min=1, max=256, help="How many files to read at once.")] = 4,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Read every stored file and compare it with its sha256. The server can keep running."""
    from blockport.service.infra.settings import Settings
    from blockport.service.storage.opening import open_for_reading
    from blockport.service.zoo.maintenance.audit import audit

    with open_for_reading(Settings.load(data_dir=data_dir)) as (database, blobs), progress_bars() as progress:
        result = audit(database, blobs, jobs, progress)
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
def move(
    source: Annotated[Path, typer.Argument(metavar="DATA_DIR", help="The data directory of a stopped server.")],
) -> None:
    """Copy a data directory's models, jobs and tokens into the new fleet that the settings name."""
    from blockport.service import moving
    from blockport.service.infra.settings import Settings
    from blockport.service.storage.bucket.fleet import open_fleet
    from blockport.service.storage.disk.embedded import open_data_dir, require_data_dir

    settings = Settings.load()
    if not settings.is_fleet:
        raise UsageError("Name the fleet to move to, with BLOCKPORT_DATABASE_URL and BLOCKPORT_BUCKET.")
    require_data_dir(source)
    with open_data_dir(source) as old, open_fleet(settings) as fleet, progress_bars() as progress:
        models, size = moving.move(old, fleet, progress)
    print(f"Copied {models:,} models, {display.size(size)}, to {settings.bucket}. {source} has not been deleted.")
