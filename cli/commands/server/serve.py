"""`blockport serve` runs the service."""

from typing import Annotated

import typer

from blockport.cli.options import DataDir


def serve(
    host: Annotated[
        str | None, typer.Option(help="The address; any but loopback needs tokens.", show_default="127.0.0.1")
    ] = None,
    port: Annotated[int | None, typer.Option(help="The port; 0 picks a free one.", show_default="8000")] = None,
    data_dir: DataDir = None,
    no_worker: Annotated[bool, typer.Option("--no-worker", help="In a fleet, leave all jobs to the workers.")] = False,
) -> None:
    """Run the REST service and its worker. BLOCKPORT_* variables hold the other settings."""
    from blockport.service.infra.settings import Settings
    from blockport.service.server import run_server

    def announce(url: str) -> None:
        typer.echo(f"blockport is listening on {url} (API docs: {url}/docs)")

    run_server(Settings.load(host=host, port=port, data_dir=data_dir), announce, with_worker=not no_worker)
