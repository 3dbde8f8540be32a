"""These routes redirect the addresses that Hub clients print to a model's pages."""

from fastapi import APIRouter, Response
from starlette.convertors import StringConvertor, register_url_convertor

from blockport.service.web.filters import model_url
from blockport.service.web.rendering import redirect
from blockport.service.zoo.dependencies import Name, TheZoo


class _OutsideTheApis(StringConvertor):
    """A mistyped route must not be taken for a model."""

    regex = "(?!(?:v1|api)/)[^/]+"


register_url_convertor("outside_apis", _OutsideTheApis())

router = APIRouter(prefix="/{owner:outside_apis}/{name}")


@router.get("")
def follow_model_link(zoo: TheZoo, model: Name) -> Response:
    return redirect(model_url(zoo.model(model).id))


@router.get("/commit/{revision}")
def follow_commit_link(model: Name, revision: str) -> Response:
    return redirect(model_url(str(model), revision))


@router.get("/tree/{revision}")
@router.get("/tree/{revision}/{path:path}")
@router.get("/blob/{revision}/{path:path}")
def follow_file_link(model: Name, revision: str) -> Response:
    return redirect(model_url(str(model), revision, "files"))
