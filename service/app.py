"""This module assembles the FastAPI application from the routers of each package."""

from fastapi import Depends, FastAPI
from starlette.types import ASGIApp, Receive, Scope, Send

import blockport
from blockport.converters.core.option_names import options_as_fields
from blockport.service import health, metrics, team
from blockport.service.access.gate import Gate
from blockport.service.access.guard import GUARDED, guard
from blockport.service.configs import routes as config_routes
from blockport.service.http import problems
from blockport.service.http.bodies import BodyGuard
from blockport.service.http.requesters import take_turn, tracking_requesters
from blockport.service.hub import read_routes, write_routes
from blockport.service.jobs import routes as job_routes
from blockport.service.jobs.engine.engine import Engine
from blockport.service.jobs.watch import Watch
from blockport.service.web.site import add_pages
from blockport.service.zoo import routes as zoo_routes
from blockport.service.zoo.catalogue import Zoo
from blockport.service.zoo.uploads import routes as upload_routes

_DESCRIPTION = """
Upload a checkpoint, convert it, and download the result with the proof that it computes the same.

1. `POST /v1/models/{owner}/{name}/revisions` uploads it.
2. `POST /v1/conversions` starts a job.
3. `GET /v1/jobs/{id}` follows the job. Its `result` has the report and the URL of the download.
"""


def _naming_fields(app: ASGIApp) -> ASGIApp:
    """A report words its evidence when it is shown, so every answer is made with options named as fields."""

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        with options_as_fields():
            await app(scope, receive, send)

    return answer


def create_probes(zoo: Zoo) -> FastAPI:
    """Create a worker's application, which answers only the health probes."""
    app = FastAPI(openapi_url=None)
    app.state.zoo = zoo
    problems.install_handlers(app)
    app.include_router(health.router)
    return app


def create_app(zoo: Zoo, engine: Engine, gate: Gate, public_url: str | None = None) -> FastAPI:
    app = FastAPI(
        title="blockport",
        version=blockport.__version__,
        description=_DESCRIPTION,
        docs_url=None,
        redoc_url=None,
        dependencies=[*GUARDED, Depends(take_turn)],
        responses=problems.declared({"default": "Any other error."}),
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.zoo = zoo
    app.state.engine = engine
    app.state.watch = Watch(zoo.data.database)
    app.state.gate = gate
    app.state.public_url = public_url
    app.add_middleware(BodyGuard, zoo.limits, guard)
    app.add_middleware(_naming_fields)
    app.add_middleware(tracking_requesters)
    problems.install_handlers(app)
    # The Hub's routes come last, since some of them begin with any owner's name.
    for router in (
        upload_routes.router,
        zoo_routes.router,
        job_routes.router,
        team.router,
        config_routes.router,
        health.router,
        metrics.router,
        write_routes.router,
        read_routes.router,
    ):
        app.include_router(router)
    add_pages(app)
    return app
