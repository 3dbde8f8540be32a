"""A browser's session is a cookie that stands in for a token, and ends when that token is revoked."""

from urllib.parse import urlsplit

from fastapi import Request, Response

from blockport.service.access.caller import Caller
from blockport.service.access.gate import Gate
from blockport.service.infra.errors import ForbiddenError, UnauthorizedError

COOKIE = "blockport_session"

_PURPOSE = "session"
_SECONDS = 7 * 24 * 3600


def begin_session(request: Request, response: Response, gate: Gate, caller: Caller) -> None:
    secure = urlsplit(request.app.state.public_url or str(request.base_url)).scheme == "https"
    grant = gate.sign(caller, _PURPOSE, _SECONDS, {})
    response.set_cookie(COOKIE, grant, max_age=_SECONDS, secure=secure, httponly=True, samesite="lax")


def resume_session(request: Request, gate: Gate) -> Caller:
    try:
        caller, _ = gate.redeem(request.cookies[COOKIE], _PURPOSE)
    except UnauthorizedError:
        raise UnauthorizedError("The session has expired, or its token has been revoked. Sign in again.") from None
    if request.method not in ("GET", "HEAD"):
        require_same_origin(request)
    return caller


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
