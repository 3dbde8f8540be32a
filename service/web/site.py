"""This module adds the pages to the application, and shows errors as pages to browsers."""

import inspect
from urllib.parse import quote

from fastapi import APIRouter, FastAPI, Request, Response

from blockport.service.access.guard import Access
from blockport.service.http.problems import Problem
from blockport.service.web import assets
from blockport.service.web.pages import config, curation, jobs, links, model, sign_in, team, upload, zoo
from blockport.service.web.pages.start import batch, compare, convert, edit, hub, verify
from blockport.service.web.rendering import redirect, render, wants_page

_router = APIRouter()


@_router.get("/docs")
@Access(public=True)
def show_docs(request: Request) -> Response:
    return render(request, "docs.html")


def add_pages(app: FastAPI) -> None:
    """Add the pages. Call this last: the short links match any two names, and it wraps the existing error handlers."""
    pages = (
        zoo,
        model,
        convert,
        edit,
        verify,
        compare,
        batch,
        hub,
        curation,
        upload,
        jobs,
        config,
        team,
        sign_in,
        assets,
    )
    for router in (_router, *(page.router for page in pages), links.router):
        app.include_router(router, include_in_schema=False)

    as_problem = app.exception_handlers[Exception]

    async def respond(request: Request, error: Exception) -> Response:
        response = as_problem(request, error)
        response = await response if inspect.isawaitable(response) else response
        assert isinstance(response, Response)
        return _as_page(request, response) if wants_page(request) else response

    for kind, handler in app.exception_handlers.items():
        if handler is as_problem:
            app.exception_handlers[kind] = respond


def _as_page(request: Request, response: Response) -> Response:
    problem = Problem.model_validate_json(bytes(response.body))
    if problem.status == 405 and request.method == "GET" and not request.url.path.startswith(("/v1/", "/api/")):
        # A form's address stays in the address bar after an error, and opening it leads to the form's page.
        return redirect(quote("/" + request.url.path.strip("/").rpartition("/")[0]))
    page = sign_in.ask(request, problem) if problem.status == 401 else render(request, "error.html", problem)
    page.headers.update({name: value for name, value in response.headers.items() if name not in page.headers})
    return page
