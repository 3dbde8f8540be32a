"""The application makes this check before every route, unless the route says otherwise.

A route needs a valid token, or a session begun with one. One with `{owner}` in its path also needs rights to that
owner: `read` for GET and HEAD, and `write` for any other method. A route that learns of an owner from its body or from
stored data calls `caller.require` itself.
"""

from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import anyio
from fastapi import Depends, Request
from fastapi.security import HTTPBearer
from fastapi.security.utils import get_authorization_scheme_param

from blockport.service.access.caller import LOCAL_USER, Caller, Right
from blockport.service.access.gate import Claims, Gate
from blockport.service.access.loopback import refuse_foreign
from blockport.service.access.sessions import COOKIE, resume_session
from blockport.service.changes.actor import Actor, acting

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Access:
    """This decorator marks a handler that needs other credentials than the default."""

    right: Right | None = None
    """The handler needs this right to the `{owner}` in its path."""
    grant: str | None = None
    """The handler takes a grant with this purpose in place of a token."""
    public: bool = False

    def __call__(self, handler: F) -> F:
        handler.__dict__["access"] = self
        return handler


def access_of(handler: object) -> Access:
    return getattr(handler, "access", Access())


async def guard(request: Request) -> None:
    access = access_of(request.scope.get("endpoint"))
    if access.public or hasattr(request.state, "caller"):
        return
    caller = await anyio.to_thread.run_sync(_identify, request, access)
    if (owner := request.path_params.get("owner")) is not None:
        caller.require(access.right or ("read" if request.method in ("GET", "HEAD") else "write"), owner)
    request.state.caller = caller


def _identify(request: Request, access: Access) -> Caller:
    """This is the only function that reads credentials from a request."""
    gate: Gate = request.app.state.gate
    scheme, secret = get_authorization_scheme_param(request.headers.get("authorization"))
    bearer = secret if scheme.lower() == "bearer" else ""
    if access.grant is not None:
        caller, request.state.claims = gate.redeem(request.query_params.get("grant", bearer), access.grant)
        return caller
    if not bearer and COOKIE in request.cookies and not gate.is_open():
        return resume_session(request, gate)
    caller = gate.admit(bearer)
    if caller is LOCAL_USER:
        refuse_foreign(request.headers)
    return caller


async def _attribute_changes(request: Request) -> AsyncIterator[None]:
    """Whatever a route changes is recorded under its caller's name. A public route has no caller."""
    caller: Caller | None = getattr(request.state, "caller", None)
    with acting(Actor(caller.name, caller.token_id) if caller else Actor()):
        yield


async def _gate(request: Request) -> Gate:
    gate: Gate = request.app.state.gate
    return gate


async def _caller(request: Request) -> Caller:
    caller: Caller = request.state.caller
    return caller


async def _claims(request: Request) -> Claims:
    claims: Claims = request.state.claims
    return claims


# The scheme only puts the token into the OpenAPI schema, and so an Authorize button on /docs.
GUARDED = [Depends(HTTPBearer(auto_error=False)), Depends(guard), Depends(_attribute_changes)]

TheGate = Annotated[Gate, Depends(_gate)]
TheCaller = Annotated[Caller, Depends(_caller)]
TheClaims = Annotated[Claims, Depends(_claims)]
