"""Several kinds of job take these steps when they check a request."""

import hashlib
import json

from blockport.service.access.caller import Caller
from blockport.service.zoo.catalogue import Zoo
from blockport.service.zoo.names import parse_reference
from blockport.service.zoo.schemas import Revision


def readable(zoo: Zoo, caller: Caller, reference: str) -> Revision:
    """Return the revision that `owner/name[@revision]` names, if the caller may read it."""
    model, revision = parse_reference(reference)
    caller.require("read", model.owner)
    return zoo.revision(model, revision)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
