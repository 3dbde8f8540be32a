"""From a token, or a signed stand-in for one, to a caller."""

import base64
import hmac
import json
import time
from typing import Any

from blockport.service.access.caller import LOCAL_USER, Caller
from blockport.service.access.tokens import Tokens
from blockport.service.infra.database import Database
from blockport.service.infra.errors import UnauthorizedError
from blockport.service.infra.keys import signing_key

Claims = dict[str, Any]


class Gate:
    def __init__(self, database: Database, *, loopback: bool) -> None:
        self._tokens = Tokens(database)
        self._may_be_open = loopback
        with database.read() as session:
            self._key = signing_key(session)

    def is_open(self) -> bool:
        """The first token closes a running server, for good."""
        if self._may_be_open and self._tokens.any_made():
            self._may_be_open = False
        return self._may_be_open

    def admit(self, secret: str | None) -> Caller:
        if self.is_open():
            return LOCAL_USER
        if not secret:
            raise UnauthorizedError(
                "This server needs a token, sent as `Authorization: Bearer TOKEN`. Set BLOCKPORT_TOKEN for blockport, "
                "or HF_TOKEN for a Hugging Face client. `blockport token create` makes one on the server."
            )
        return self._tokens.by_secret(secret)

    def readmit(self, token_id: str | None) -> Caller:
        """A caller admitted earlier, unless the token has been revoked since."""
        return self.admit(None) if token_id is None else self._tokens.by_id(token_id)

    def sign(self, caller: Caller, purpose: str, seconds: int, claims: Claims) -> str:
        """A grant: text that stands in for the caller's token, for one purpose and for a time. Anyone can read it."""
        content = json.dumps([caller.token_id, int(time.time()) + seconds, claims], separators=(",", ":"))
        payload = base64.urlsafe_b64encode(content.encode()).decode().rstrip("=")
        return f"{payload}.{self._signature(purpose, payload)}"

    def redeem(self, grant: str, purpose: str) -> tuple[Caller, Claims]:
        payload, _, signature = grant.partition(".")
        if not (grant.isascii() and hmac.compare_digest(signature, self._signature(purpose, payload))):
            raise UnauthorizedError("The signature is missing or wrong. Use the URL exactly as the server gave it.")
        token_id, expires, claims = json.loads(base64.urlsafe_b64decode(payload + "=="))
        if time.time() > expires:
            raise UnauthorizedError("The signature has expired. The parts already sent are kept, so start again.")
        return self.readmit(token_id), claims

    def _signature(self, purpose: str, payload: str) -> str:
        return hmac.digest(self._key, f"{purpose}.{payload}".encode(), "sha256").hex()
