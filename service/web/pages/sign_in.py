"""These routes sign a browser in with a token, and sign it out."""

import re

from fastapi import APIRouter, Depends, Request, Response

from blockport.service.access.guard import Access, TheGate
from blockport.service.access.sessions import COOKIE, begin_session, end_session, require_same_origin
from blockport.service.http.problems import Problem
from blockport.service.infra.errors import UnauthorizedError
from blockport.service.web.rendering import Fields, redirect, render

router = APIRouter()

# Browsers read `//host` and `/\host` as another site, and drop tabs and line ends first.
_OWN_PATH = re.compile(r"/(?![/\\])[!-~]*")
_ORIGIN = re.compile(r"^https?://[^/]*")


def ask(request: Request, problem: Problem) -> Response:
    """Ask a browser that has no session to sign in. That leads back to the page that it wanted, or to its form."""
    referrer = _ORIGIN.sub("", request.headers.get("referer", "/"))
    wanted = f"{request.url.path}?{request.url.query}".rstrip("?") if request.method == "GET" else referrer
    notice = problem.detail if COOKIE in request.cookies else None
    return render(request, "sign_in.html", problem, next=wanted, notice=notice)


@router.get("/sign-in")
@Access(public=True)
def show_sign_in_form(request: Request, gate: TheGate) -> Response:
    return redirect("/") if gate.is_open() else render(request, "sign_in.html", next="/", notice=None)


@router.post("/sign-in", dependencies=[Depends(require_same_origin)])
@Access(public=True)
def sign_in(request: Request, gate: TheGate, fields: Fields) -> Response:
    wanted = fields.get("next", "/")
    response = redirect(wanted if _OWN_PATH.fullmatch(wanted) else "/")
    if gate.is_open():
        return response
    try:
        begin_session(request, response, gate, gate.admit(fields.get("token", "").strip()))
    except UnauthorizedError as error:
        notice = "That token is not one of this server's, or has been revoked."
        return render(request, "sign_in.html", Problem.of(error), next=wanted, notice=notice)
    return response


@router.post("/sign-out", dependencies=[Depends(require_same_origin)])
@Access(public=True)
def sign_out(request: Request, gate: TheGate) -> Response:
    response = redirect("/")
    end_session(request, response, gate)
    return response
