"""The handler of each kind of job, and what the operator lets jobs reach beyond the zoo."""

from dataclasses import dataclass
from functools import partial
from typing import Self

from blockport.service.infra.settings import Settings
from blockport.service.jobs.engine.run import Handler
from blockport.service.jobs.kinds.batch.job import run_batch_job
from blockport.service.jobs.kinds.conversion.job import run_conversion_job
from blockport.service.jobs.kinds.folders import Roots
from blockport.service.jobs.kinds.hub.job import run_export_job, run_import_job
from blockport.service.jobs.kinds.hub.work import Hub
from blockport.service.jobs.kinds.parity.job import run_parity_job
from blockport.service.jobs.schemas import Kind


@dataclass(frozen=True)
class Reach:
    roots: Roots
    hub: Hub | None

    @classmethod
    def of(cls, settings: Settings) -> Self:
        token = settings.hub_token.get_secret_value() if settings.hub_token else None
        hub = Hub(str(settings.hub_endpoint).rstrip("/"), token) if settings.hub_endpoint else None
        return cls(Roots(settings.batch_roots, settings.data_dir.expanduser().resolve()), hub)


def handlers(reach: Reach) -> dict[Kind, Handler]:
    return {
        "conversion": partial(run_conversion_job, reach.roots),
        "batch": partial(run_batch_job, reach.roots),
        "parity-check": run_parity_job,
        "import": partial(run_import_job, reach.hub),
        "export": partial(run_export_job, reach.hub),
    }
