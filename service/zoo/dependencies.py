"""Routes and pages declare these parameters to receive the zoo, or the model that their address names."""

from typing import Annotated

from fastapi import Depends, Query, Request

from blockport.service.http.problems import declared
from blockport.service.zoo.catalogue import Zoo
from blockport.service.zoo.names import ModelName
from blockport.service.zoo.schemas import PARENT_DESCRIPTION, RevisionId


async def _zoo(request: Request) -> Zoo:
    zoo: Zoo = request.app.state.zoo
    return zoo


async def _model_name(owner: str, name: str) -> ModelName:
    return ModelName(owner, name)


TheZoo = Annotated[Zoo, Depends(_zoo)]
Name = Annotated[ModelName, Depends(_model_name)]
Parent = Annotated[RevisionId | None, Query(description=PARENT_DESCRIPTION)]
CARD_CONFLICT = declared({409: "Someone else has changed the card since `parent`."})
"""A route that takes `Parent` can give this answer."""
