"""`blockport ready` asks a server or a worker whether it can do its work."""

import os
from typing import Annotated

import typer

from blockport.cli.options import EXIT_FAILED

_TIMEOUT_SECONDS = 12


def ready(
    url: Annotated[
        str | None, typer.Argument(help="The address of a server or a worker.", show_default="this machine's server")
    ] = None,
) -> None:
    """Exit with 0 if a server or a worker can use its database and its store. It is the images' health check."""
    import httpx

    url = url or f"http://127.0.0.1:{os.environ.get('BLOCKPORT_PORT') or 8000}"
    try:
        response = httpx.get(f"{url.rstrip('/')}/readyz", timeout=_TIMEOUT_SECONDS, trust_env=False)
        answer = response.json()
        problem = None if response.is_success and answer == {"status": "ok"} else answer["detail"]
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        problem = f"It does not answer: {error}. Check the address, and that it has been started."
    except (ValueError, LookupError, TypeError):
        problem = "It does not answer as blockport does. Check the address."
    print(f"{url} is not ready. {problem}" if problem else f"{url} is ready.")
    if problem:
        raise typer.Exit(EXIT_FAILED)
