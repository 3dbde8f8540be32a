"""This module renders templates into responses, and parses posted forms."""

from functools import partial
from http import HTTPStatus
from typing import Annotated

import anyio
from fastapi import Depends, Request
from fastapi.responses import HTMLResponse, RedirectResponse

from blockport.errors import BlockportError
from blockport.service.access.caller import Caller, Right
from blockport.service.http.problems import Problem
from blockport.service.web import assets
from blockport.service.web.deleted_links import unlink_deleted
from blockport.service.web.form_fields import parse_fields
from blockport.service.web.templating import TEMPLATES
from blockport.service.zoo.dependencies import TheZoo

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    # With `no-referrer`, a browser would send the pages' own forms with `Origin: null`.
    "Referrer-Policy": "same-origin",
}
_SHORT_FORM = 2**16

TEMPLATES.globals["asset"] = assets.url


def render(request: Request, template: str, problem: Problem | None = None, /, **context: object) -> HTMLResponse:
    """Render a template. If there is a problem, the page shows it and takes its HTTP status.

    Every template has `fields`, which holds what was posted, and `may(right, owner)`, which tells what to offer.
    """
    caller = getattr(request.state, "caller", None)
    given = {"fields": getattr(request.state, "fields", {}), "form": None, "may": partial(_may, caller)}
    html = TEMPLATES.get_template(template).render(given | context, request=request, caller=caller, problem=problem)
    html = unlink_deleted(html, request.app.state.zoo)
    # Back can return to the answer to a form only if the browser has kept it.
    headers = _HEADERS | {"Cache-Control": "private, no-cache" if request.method == "POST" else "no-store"}
    # A config or a header can spell half of a surrogate pair, which UTF-8 cannot.
    return HTMLResponse(html.encode(errors="backslashreplace"), problem.status if problem else 200, headers)


def _may(caller: Caller | None, right: Right, owner: str | None = None) -> bool:
    """Tell whether the caller has the right to an owner, or to the owner of `owner/name`, or else to any owner."""
    if caller is None:
        return False
    return caller.may(right, owner.partition("/")[0] if owner else min(caller.owners or {""}))


def refused(request: Request, template: str, error: BlockportError, /, **context: object) -> HTMLResponse:
    """Show a form again, with what was typed in it and the error that this caused.

    A page with several forms is told which one it was by `form`.
    """
    return render(request, template, Problem.of(error), **context)


def redirect(url: str) -> RedirectResponse:
    return RedirectResponse(url, HTTPStatus.SEE_OTHER)


def wants_page(request: Request) -> bool:
    return "text/html" in request.headers.get("accept", "")


async def _fields(request: Request, zoo: TheZoo) -> dict[str, str]:
    body = await request.body()
    parse = partial(parse_fields, body)
    fields = parse() if len(body) <= _SHORT_FORM else await anyio.to_thread.run_sync(zoo.pool.call, parse)
    request.state.fields = fields
    return fields


Fields = Annotated[dict[str, str], Depends(_fields)]
