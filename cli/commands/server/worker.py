"""`blockport worker`."""

import enum
from pathlib import Path
from typing import Annotated, get_args

import typer


class Queue(enum.StrEnum):
    cpu = "cpu"
    gpu = "gpu"


def worker(
    queue: Annotated[list[Queue] | None, typer.Option(help="The jobs to take. Repeatable.", show_default="cpu")] = None,
    data_dir: Annotated[
        Path | None, typer.Option(help="Where its scratch files go.", show_default="./blockport-data")
    ] = None,
) -> None:
    """Run a fleet's jobs. BLOCKPORT_DATABASE_URL and BLOCKPORT_BUCKET name the fleet."""
    from blockport.service.infra.settings import Settings
    from blockport.service.jobs.engine.schemas import Queue as JobQueue
    from blockport.service.server import run_worker

    queues = [each for each in get_args(JobQueue) if each in (queue or [Queue.cpu])]

    def announce(name: str) -> None:
        typer.echo(f"blockport worker {name} is taking {' and '.join(queues)} jobs")

    run_worker(Settings.load(data_dir=data_dir), queues, announce)
