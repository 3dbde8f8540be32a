"""This module tells which model names are taken, and suggests free ones."""

from collections.abc import Sequence
from itertools import count

from sqlalchemy import select

from blockport.service.access.caller import Caller
from blockport.service.jobs.engine.schemas import UNFINISHED
from blockport.service.jobs.engine.tables import JobOwnerRow, JobRow
from blockport.service.zoo.catalogue import Zoo
from blockport.service.zoo.names import ModelName
from blockport.service.zoo.tables import ModelRow, RevisionRow

_LONGEST_STEM = 76
"""A name has at most 96 characters, so this leaves room for a word and a number."""


def home_of(caller: Caller, owner: str = "local") -> str:
    """Return this owner if the caller's token reaches it, or else the first one that it does."""
    return owner if caller.owners is None or owner.lower() in caller.owners else min(caller.owners)


def taken_names(zoo: Zoo, names: Sequence[ModelName], *, except_job_key: str | None = None) -> list[str]:
    """List those of one owner's names whose models have a revision, or will get one from an unfinished job."""
    taken = _taken(zoo, names[0].owner, except_job_key) if names else set()
    return [str(name) for name in names if name.key in taken]


def free_name(zoo: Zoo, owner: str, stem: str, suffix: str = "") -> str:
    """Return `owner/stem` with the suffix, and with a number after that if the name is taken."""
    stem = stem[:_LONGEST_STEM].rstrip("-.")
    return f"{owner}/{stem}{free_suffix(zoo, owner, [stem], suffix)}"


def free_suffix(zoo: Zoo, owner: str, stems: Sequence[str], suffix: str) -> str:
    """Return the suffix, numbered if need be, with which every one of these names is free."""
    taken = _taken(zoo, owner, None)
    numbered = (suffix if number == 1 else f"{suffix}-{number}" for number in count(1))
    return next(each for each in numbered if taken.isdisjoint(f"{owner}/{stem}{each}".lower() for stem in stems))


def _taken(zoo: Zoo, owner: str, except_job_key: str | None) -> set[str]:
    models = (
        select(ModelRow.key)
        .filter_by(owner_key=owner.lower())
        .where(ModelRow.serial.in_(select(RevisionRow.model_serial)))
    )
    jobs = (
        select(JobRow.key, JobRow.request["destination"].as_string())
        .where(JobRow.status.in_(UNFINISHED))
        .where(JobRow.owners.any(JobOwnerRow.owner_key == owner.lower()))
    )
    with zoo.data.database.read() as session:
        # The jobs come first, so that one which ends in between is found by its model.
        coming = {
            name.lower() for key, name in session.execute(jobs) if name and (key is None or key != except_job_key)
        }
        return coming | set(session.scalars(models))
