"""This page holds the form that drops a model's blocks, changes their mixers, or builds another config."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response

from blockport.converters.core.options import ReadOptions, read_options
from blockport.converters.io.documents import dump_yaml, parse_document
from blockport.errors import BlockportError
from blockport.model.config import MixerConfig
from blockport.service.access.guard import Access, TheCaller
from blockport.service.jobs.kinds.edit.job import EDIT, EditRequest
from blockport.service.web.naming import free_name, home_of
from blockport.service.web.outline import Outline, read_outline
from blockport.service.web.pages.model import PREFIX, TheView, View
from blockport.service.web.pages.start.fields import Earlier, StatedOptions, fields_of, read_request
from blockport.service.web.pages.start.submission import destination_of, start
from blockport.service.web.rendering import Fields, render
from blockport.service.zoo.catalogue import Zoo
from blockport.service.zoo.dependencies import Name, TheZoo

router = APIRouter(prefix=PREFIX)

_MIXERS = [name for name, each in MixerConfig.variants.items() if "mixers" not in each.model_fields]
_BY_MIXER = ("replace", "select")
"""These options have a field for each mixer, such as `replace.gdn`, which lists the blocks that get it."""


@router.get("/edit")
def show_edit_form(
    request: Request,
    zoo: TheZoo,
    caller: TheCaller,
    model: Name,
    view: TheView,
    earlier: Earlier,
    stated: StatedOptions,
) -> Response:
    if earlier:
        fields = _fields_of(earlier) | stated
    else:
        destination = free_name(zoo, home_of(caller, model.owner), model.name, "-edited")
        fields = {"destination": destination, "check": "on", "derive": "on", **stated}
    return render(request, "start/edit.html", fields=fields, **_context(zoo, view, fields))


@router.post("/edit")
@Access(right="read")
def submit_edit_form(request: Request, zoo: TheZoo, view: TheView, fields: Fields) -> Response:
    def read() -> EditRequest:
        config = parse_document(fields["config"], "The config") if "config" in fields else None
        # The form holds the model's own config at first, which asks for nothing.
        changed = config is not None and config != _outline(zoo, view, fields).config
        return read_request(
            EditRequest,
            fields,
            source=view.revision.reference,
            config=config if changed else None,
            check="check" in fields,
            derive="derive" in fields,
            **{option: _choices(option, fields) for option in _BY_MIXER},
        )

    context = partial(_context, zoo, view, fields)
    return start(request, EDIT, read, "start/edit.html", context, destination_of)


def _choices(option: str, fields: Mapping[str, str]) -> list[str]:
    prefix = f"{option}."
    return [f"{blocks}={name.removeprefix(prefix)}" for name, blocks in fields.items() if name.startswith(prefix)]


def _fields_of(request: Mapping[str, Any]) -> dict[str, str]:
    fields = fields_of(request) | {"drop_blocks": ",".join(map(str, request.get("drop_blocks", ())))}
    for option in _BY_MIXER:
        for block, mixer in request.get(option, {}).items():
            name = f"{option}.{mixer}"
            fields[name] = f"{fields[name]},{block}" if name in fields else block
    return fields


def _context(zoo: Zoo, view: View, fields: Mapping[str, str]) -> dict[str, object]:
    try:
        outline = _outline(zoo, view, fields)
    except BlockportError as error:
        return {"view": view, "outline": str(error)}
    return {"view": view, "outline": outline, "own_config": dump_yaml(outline.config), "mixers": _MIXERS}


def _outline(zoo: Zoo, view: View, fields: Mapping[str, str]) -> Outline:
    options = read_options(read_request(ReadOptions, fields), view.revision)
    with zoo.data.workspace() as workspace:
        return zoo.pool.call(partial(read_outline, zoo.check_out(view.revision.reference, workspace), options))
