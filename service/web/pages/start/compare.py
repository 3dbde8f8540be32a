"""This page shows the files and settings that differ between two revisions, and starts a diff of their weights."""

from collections.abc import Mapping
from functools import partial

from fastapi import APIRouter, Request, Response

from blockport.converters.core.options import ReadOptions, read_options
from blockport.converters.operations.diff.report import SettingDifference
from blockport.errors import BlockportError
from blockport.service.access.caller import Caller
from blockport.service.access.guard import TheCaller
from blockport.service.http.paging import PageRequest
from blockport.service.jobs.kinds.diff.job import DIFF, DiffRequest
from blockport.service.jobs.kinds.planning import readable
from blockport.service.web.differences import compare_configs, compare_files
from blockport.service.web.pages.model import PREFIX, TheView, View, origin_of
from blockport.service.web.pages.start.fields import read_request
from blockport.service.web.pages.start.submission import start
from blockport.service.web.rendering import Fields, refused, render
from blockport.service.zoo.catalogue import Zoo
from blockport.service.zoo.dependencies import TheZoo
from blockport.service.zoo.names import ModelName
from blockport.service.zoo.schemas import Revision, Search

router = APIRouter(prefix=PREFIX)

_TEMPLATE = "start/compare.html"


@router.get("/compare")
def show_comparison(request: Request, zoo: TheZoo, caller: TheCaller, view: TheView) -> Response:
    fields = {name: value.strip() for name, value in request.query_params.items() if value.strip()}
    form = _form(zoo, caller, view)
    if "other" not in fields:
        return render(request, _TEMPLATE, fields=fields, **form)
    try:
        return render(request, _TEMPLATE, fields=fields, **form | _comparison(zoo, caller, view.revision, fields))
    except BlockportError as error:
        return refused(request, _TEMPLATE, error, fields=fields, **form)


@router.post("/compare")
def submit_comparison(request: Request, zoo: TheZoo, caller: TheCaller, view: TheView, fields: Fields) -> Response:
    read = partial(read_request, DiffRequest, fields, first=view.revision.reference, second=fields.get("other"))
    return start(request, DIFF, read, _TEMPLATE, partial(_form, zoo, caller, view))


def _form(zoo: Zoo, caller: Caller, view: View) -> dict[str, object]:
    revisions = zoo.history(ModelName.parse(view.model.id), PageRequest(limit=6)).items
    earlier = [each for each in revisions if each.revision != view.revision.revision]
    return {
        "view": view,
        "other": None,
        "origin": origin_of(zoo, view),
        "revisions": earlier,
        "models": zoo.models(caller, PageRequest(), Search()).items,
    }


def _comparison(zoo: Zoo, caller: Caller, first: Revision, fields: Mapping[str, str]) -> dict[str, object]:
    second, stated = readable(zoo, caller, fields["other"]), read_request(ReadOptions, fields)
    settings: list[SettingDifference] | str
    with zoo.data.workspace() as workspace:
        sides = [(zoo.check_out(each.reference, workspace), read_options(stated, each)) for each in (first, second)]
        try:
            settings = zoo.pool.call(partial(compare_configs, sides))
        except BlockportError as error:  # The files can be compared even where one side is no checkpoint.
            settings = str(error)
    return {"other": second, "files": compare_files(first.files, second.files), "settings": settings}
