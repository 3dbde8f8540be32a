"""This module renders templates into responses, and parses posted forms."""

from functools import partial
from http import HTTPStatus
from typing import Annotated
from urllib.parse import parse_qsl

from fastapi import Depends, Request
from fastapi.responses import HTMLResponse, RedirectResponse

from blockport.errors import BlockportError, UsageError
from blockport.service.access.caller import Caller, Right
from blockport.service.http.problems import Problem
from blockport.service.web import assets
from blockport.service.web.deleted_links import unlink_deleted
from blockport.service.web.templating import TEMPLATES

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
_MAX_FIELDS = 100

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


async def _fields(request: Request) -> dict[str, str]:
    """Read the fields of a posted form, without those that were left blank."""
    try:
        pairs = parse_qsl((await request.body()).decode(), errors="strict", max_num_fields=_MAX_FIELDS)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(
            f"Line {line} has a byte that is not UTF-8, so the form was not used. Send it as UTF-8."
        ) from None
    except ValueError:
        raise UsageError(f"A form has at most {_MAX_FIELDS} fields. Send fewer.") from None
    request.state.fields = fields = {name: value.replace("\r\n", "\n") for name, value in pairs if value.strip()}
    return fields


Fields = Annotated[dict[str, str], Depends(_fields)]
