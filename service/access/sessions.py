"""A browser's session is a cookie that stands in for a token, and ends at its sign-out or with that token."""

import datetime
import hashlib
import secrets
from contextlib import suppress
from urllib.parse import urlsplit

from fastapi import Request, Response
from sqlalchemy import delete

from blockport.service.access.caller import Caller
from blockport.service.access.gate import Gate
from blockport.service.access.tables import EndedSessionRow
from blockport.service.changes.actor import Actor, acting
from blockport.service.changes.trail import record
from blockport.service.infra.database import now, upsert
from blockport.service.infra.errors import ForbiddenError, UnauthorizedError

COOKIE = "blockport_session"

_PURPOSE = "session"
_SECONDS = 7 * 24 * 3600


def begin_session(request: Request, response: Response, gate: Gate, caller: Caller) -> None:
    secure = urlsplit(request.app.state.public_url or str(request.base_url)).scheme == "https"
    grant = gate.sign(caller, _PURPOSE, _SECONDS, {"session": secrets.token_hex(8)})
    response.set_cookie(COOKIE, grant, max_age=_SECONDS, secure=secure, httponly=True, samesite="lax")


def resume_session(request: Request, gate: Gate) -> Caller:
    caller = _caller_of(gate, request.cookies[COOKIE])
    if caller is None:
        raise UnauthorizedError("The session has expired or ended, or its token has been revoked. Sign in again.")
    if request.method not in ("GET", "HEAD"):
        require_same_origin(request)
    return caller


def end_session(request: Request, response: Response, gate: Gate) -> None:
    """Delete the browser's cookie, and refuse every copy of it. The token's other sessions go on."""
    response.delete_cookie(COOKIE)
    cookie = request.cookies.get(COOKIE, "")
    if (caller := _caller_of(gate, cookie)) is None:
        return
    row = {"sha256": _identity(cookie), "expires_at": now() + datetime.timedelta(seconds=_SECONDS)}
    with acting(Actor(caller.name, caller.token_id)), gate.database.write() as session:
        session.execute(delete(EndedSessionRow).where(EndedSessionRow.expires_at < now()))
        upsert(session, EndedSessionRow, [row], key=["sha256"], update="expires_at")
        record(session, "session.ended", caller.token_id or caller.name)


def _caller_of(gate: Gate, cookie: str) -> Caller | None:
    with suppress(UnauthorizedError):
        caller, _ = gate.redeem(cookie, _PURPOSE)
        with gate.database.read() as session:
            if session.get(EndedSessionRow, _identity(cookie)) is None:
                return caller
    return None


def _identity(cookie: str) -> str:
    """The signature is left out, since base 64 can spell the same one in several ways."""
    return hashlib.sha256(cookie.rpartition(".")[0].encode()).hexdigest()


def require_same_origin(request: Request) -> None:
    """Refuse a request that another site's page made. SameSite alone would trust other ports and sibling domains.

    Browsers send `Sec-Fetch-Site` only over HTTPS and to loopback, and `Origin` with every request that changes things.
    A page can set neither header.
    """
    if (site := request.headers.get("sec-fetch-site")) is not None:
        own = site == "same-origin"
    else:
        address = urlsplit(request.app.state.public_url or str(request.base_url))
        own = request.headers.get("origin", "").lower() == f"{address.scheme}://{address.netloc}".lower()
    if not own:
        raise ForbiddenError(
            "This request did not come from this server's own pages. Behind a proxy, set BLOCKPORT_PUBLIC_URL."
        )
