"""These routes are the health probes, which both the API and a worker answer."""

from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel
from sqlalchemy import select

from blockport.service.access.guard import Access
from blockport.service.http.problems import declared
from blockport.service.zoo.dependencies import TheZoo
from blockport.service.zoo.tables import ModelRow

router = APIRouter(tags=["health"])


class Health(BaseModel):
    status: Literal["ok"] = "ok"


@router.get("/healthz")
@Access(public=True)
async def check_health() -> Health:
    """The process is answering."""
    return Health()


@router.get("/readyz", responses=declared({503: "The database or the store cannot be used."}))
@Access(public=True)
def check_readiness(zoo: TheZoo) -> Health:
    """The database and the store answer, and a data directory's disk is not full."""
    with zoo.data.database.read() as session:
        session.execute(select(ModelRow.serial).limit(1))
    zoo.data.probe()
    return Health()
