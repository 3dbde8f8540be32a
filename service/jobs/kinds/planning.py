"""Several kinds of job take these steps when they check a request."""

import hashlib
import json

from blockport.converters.io.source import Source
from blockport.service.access.caller import Caller
from blockport.service.storage.workspace import Workspace
from blockport.service.zoo.catalogue import Zoo
from blockport.service.zoo.names import parse_reference
from blockport.service.zoo.schemas import Revision


def readable(zoo: Zoo, caller: Caller, reference: str) -> Revision:
    """Return the revision that `owner/name[@revision]` names, if the caller may read it."""
    model, revision = parse_reference(reference)
    caller.require("read", model.owner)
    return zoo.revision(model, revision)


def fix_recording(zoo: Zoo, caller: Caller, name: str, source: Revision) -> tuple[str, str]:
    """Find the file that a request's `reference` names. Return its revision, and its name as `revision:path`."""
    holder, path = name.split(":", 1) if ":" in name else ("", name)
    revision = readable(zoo, caller, holder or source.reference).reference
    zoo.file(*parse_reference(revision), path)
    return revision, f"{revision}:{path}"


def check_out_recording(zoo: Zoo, workspace: Workspace, name: str | None) -> Source | None:
    """`name` is as `fix_recording` returns it."""
    if name is None:
        return None
    revision, path = name.split(":", 1)
    return zoo.check_out(revision, workspace) / path


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
