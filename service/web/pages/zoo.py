"""This page lists and searches the models."""

from fastapi import APIRouter, Request, Response
from pydantic import ValidationError

from blockport.errors import UsageError
from blockport.service.access.guard import TheCaller
from blockport.service.http.paging import Paging
from blockport.service.web.rendering import refused, render
from blockport.service.zoo.dependencies import TheZoo
from blockport.service.zoo.schemas import Search

router = APIRouter()


@router.get("/")
def show_zoo(request: Request, zoo: TheZoo, caller: TheCaller, page: Paging) -> Response:
    terms = {name: value for name in Search.model_fields if (value := request.query_params.get(name, "").strip())}
    try:
        return render(request, "zoo.html", terms=terms, page=zoo.models(caller, page, _search(terms)))
    except UsageError as error:
        return refused(request, "zoo.html", error, terms=terms, page=None)


def _search(terms: dict[str, str]) -> Search:
    try:
        return Search.model_validate({**terms, "mixer": terms.get("mixer", "").split()})
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        advice = "Write a size as `500MB` or `2GB`" if name.endswith("_size") else first["msg"]
        raise UsageError(f"Cannot search by `{name}` {terms[name][:80]!r}. {advice}.") from None
