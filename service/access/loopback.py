"""This module keeps other sites' pages away from a server that asks for no token.

A page can make the user's browser send requests to loopback: directly, which shows in `Origin`, or under a DNS name
that it has rebound, which shows in `Host`.
"""

import ipaddress
import re

from starlette.datastructures import Headers

from blockport.service.infra.errors import ForbiddenError

_AUTHORITY = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<name>[^:]+))(?::\d+)?")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def refuse_foreign(headers: Headers) -> None:
    host, origin = headers.get("host", ""), headers.get("origin")
    authority = _AUTHORITY.fullmatch(host)
    if authority is None or not is_loopback(authority["ipv6"] or authority["name"]):
        raise ForbiddenError(
            f"The Host header {host!r} is refused: without tokens this server answers only as localhost or a "
            "loopback address. Use such an address, or make a token with `blockport token create`."
        )
    if origin is not None and origin.lower() != f"http://{host.lower()}":
        raise ForbiddenError(
            f"The Origin header {origin!r} is refused: this server answers only its own pages. "
            "Send the request from those, or from a program."
        )
