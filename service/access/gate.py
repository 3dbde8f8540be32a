"""The gate turns a token into a caller. It also signs and checks grants, which stand in for a token."""

import hashlib
import time
from typing import Any

from itsdangerous import BadData, URLSafeSerializer

from blockport.service.access.caller import LOCAL_USER, Caller
from blockport.service.access.tokens import Tokens
from blockport.service.infra.database import Database
from blockport.service.infra.errors import UnauthorizedError
from blockport.service.infra.keys import signing_key

Claims = dict[str, Any]


class Gate:
    def __init__(self, database: Database, *, loopback: bool) -> None:
        self.database = database
        self._tokens = Tokens(database)
        self._may_be_open = loopback
        with database.read() as session:
            key = signing_key(session)
        self._serializer = URLSafeSerializer(
            key, signer_kwargs={"key_derivation": "hmac", "digest_method": hashlib.sha256}
        )

    def is_open(self) -> bool:
        """Tell whether requests need no token. That ends for good when the first token is made."""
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
        """Look up a caller who was admitted earlier, and refuse them if their token has been revoked since."""
        return self.admit(None) if token_id is None else self._tokens.by_id(token_id)

    def sign(self, caller: Caller, purpose: str, seconds: int, claims: Claims) -> str:
        """Make a grant, which stands in for the caller's token for one purpose and for a time. Anyone can read it."""
        return self._serializer.dumps([caller.token_id, int(time.time()) + seconds, claims], salt=purpose)

    def redeem(self, grant: str, purpose: str) -> tuple[Caller, Claims]:
        try:
            # Base64 decoding would skip characters that are not ASCII, so they become an error here.
            token_id, expires, claims = self._serializer.loads(grant.encode("ascii"), salt=purpose)
        except (BadData, UnicodeEncodeError):
            raise UnauthorizedError(
                "The signature is missing or wrong. Use the URL exactly as the server gave it, or ask for a new one."
            ) from None
        if time.time() > expires:
            raise UnauthorizedError("The signature has expired. The parts already sent are kept, so start again.")
        return self.readmit(token_id), claims
