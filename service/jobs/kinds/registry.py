"""The registry lists the kinds of job: our own, and those that installed packages add as entry points."""

from typing import Any

from blockport.errors import UsageError
from blockport.plugins import load_plugins
from blockport.service.jobs.engine.kind import JobKind
from blockport.service.jobs.kinds.batch.job import BATCH
from blockport.service.jobs.kinds.conversion.job import CONVERSION
from blockport.service.jobs.kinds.diff.job import DIFF
from blockport.service.jobs.kinds.edit.job import EDIT
from blockport.service.jobs.kinds.hub.job import EXPORT, IMPORT
from blockport.service.jobs.kinds.parity.job import PARITY_CHECK

_BUILT_IN: list[JobKind[Any]] = [CONVERSION, EDIT, BATCH, PARITY_CHECK, DIFF, IMPORT, EXPORT]


def _load() -> dict[str, JobKind[Any]]:
    kinds = {kind.name: kind for kind in _BUILT_IN}
    for kind in load_plugins("blockport.job_kinds"):
        if kind.name in kinds or any(kind.route == other.route for other in kinds.values()):
            raise UsageError(
                f"The kind of job {kind.name} has the name or the route of another. "
                "Change it, or uninstall its package."
            )
        kinds[kind.name] = kind
    return kinds


KINDS = _load()
