"""These commands act on the jobs that a server already has."""

import json
import sys
from itertools import islice
from typing import Annotated, Any

import typer

import blockport
from blockport.cli import options
from blockport.cli.progress import progress_bars
from blockport.cli.render.job import render_job, render_jobs
from blockport.cli.render.text import print_json, printable

JobId = Annotated[str, typer.Argument(metavar="ID", help="The id that `blockport job list` shows.")]
Detach = Annotated[bool, typer.Option("--detach", help="Print the job's id, and do not wait for its end.")]
Json = Annotated[bool, typer.Option("--json", help="Print the job as JSON, alone on standard output.")]


def list_jobs(
    status: Annotated[str | None, typer.Option(help="queued, running, succeeded, failed or cancelled.")] = None,
    owner: Annotated[str | None, typer.Option(help="Only the jobs of this owner.")] = None,
    kind: Annotated[str | None, typer.Option(help="Only this kind, such as conversion or parity-check.")] = None,
    parent: Annotated[str | None, typer.Option(metavar="ID", help="Only the children of this batch.")] = None,
    limit: Annotated[int, typer.Option(metavar="N", min=1, max=10**9, help="The most jobs to list.")] = 50,
    server: options.Server = options.DEFAULT_SERVER,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """List jobs, newest first."""
    with blockport.Client(server) as client:
        jobs = list(islice(client.jobs(status=status, owner=owner, kind=kind, parent=parent), limit))
    print(json.dumps([each.model_dump(mode="json") for each in jobs], indent=2) if as_json else render_jobs(jobs))


def follow(job_id: JobId, server: options.Server = options.DEFAULT_SERVER, as_json: Json = False) -> None:
    """Wait for a job to end, and print its result."""
    with blockport.Client(server) as client:
        attend(client.job(job_id), detach=False, as_json=as_json)


def cancel(job_id: JobId, server: options.Server = options.DEFAULT_SERVER, as_json: Json = False) -> None:
    """Stop a job and its children."""
    with blockport.Client(server) as client:
        job = client.job(job_id).cancel()
    print_json(job.state) if as_json else print(printable(f"Job {job.id} is {job.status}."))


def retry(
    job_id: JobId, server: options.Server = options.DEFAULT_SERVER, detach: Detach = False, as_json: Json = False
) -> None:
    """Queue a failed or cancelled job again."""
    with blockport.Client(server) as client:
        attend(client.job(job_id).retry(), detach=detach, as_json=as_json)


def attend(job: "blockport.RemoteJob[Any]", *, detach: bool, as_json: bool) -> None:
    """Follow the job and print how it ended, or with `detach` print only what it is now."""
    if detach:
        print_json(job.state) if as_json else print(printable(job.id))
        return
    if job.state.finished_at is None:
        print(printable(f"Job {job.id} is {job.status}. {job.state.waiting_for or ''}".rstrip()), file=sys.stderr)
    with progress_bars() as progress:
        job.follow(progress=progress)
    print_json(job.state) if as_json else print(render_job(job))
    # As with `blockport diff`, a difference counts as a failure.
    differs = job.state.kind == "diff" and job.result is not None and job.result.report.differs
    raise typer.Exit(options.EXIT_FAILED if job.status != "succeeded" or differs else 0)
