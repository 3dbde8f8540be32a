"""This page lists and searches the models."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import ValidationError

from blockport.errors import UsageError
from blockport.service.access.guard import TheCaller
from blockport.service.http.paging import Paging
from blockport.service.web.rendering import refused, render
from blockport.service.zoo.dependencies import TheZoo
from blockport.service.zoo.schemas import Search

router = APIRouter()

Deleted = Annotated[str | None, Query(pattern=r"^[\w.-]+/[\w.-]+$", max_length=200)]


@router.get("/")
def show_zoo(request: Request, zoo: TheZoo, caller: TheCaller, page: Paging, deleted: Deleted = None) -> Response:
    typed = {name: " ".join(request.query_params.getlist(name)).strip() for name in Search.model_fields}
    terms = {name: value for name, value in typed.items() if value}
    try:
        search = _search(terms)
        models = zoo.models(caller, page, search)
    except UsageError as error:
        return refused(request, "zoo.html", error, terms=terms, page=None, deleted=None)
    eras = zoo.eras(model.latest for model in models.items if model.latest)
    count = zoo.count(caller, search)
    return render(request, "zoo.html", terms=terms, page=models, count=count, eras=eras, deleted=deleted)


def _search(terms: dict[str, str]) -> Search:
    try:
        return Search.model_validate({**terms, "mixer": terms.get("mixer", "").split()})
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        advice = "Write a size as `500MB` or `2GB`" if name.endswith("_size") else first["msg"]
        raise UsageError(f"Cannot search for {terms[name][:80]!r}. {advice}.") from None
