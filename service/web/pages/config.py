"""This page migrates a config that the user pastes."""

from typing import get_args

from fastapi import APIRouter, Request, Response

from blockport.converters.operations.migration.options import MigrateOptions
from blockport.errors import BlockportError, UnfinishedMigrationError, UsageError
from blockport.service.access.guard import TheCaller
from blockport.service.configs.routes import migrate_body
from blockport.service.web import examples
from blockport.service.web.rendering import Fields, refused, render
from blockport.service.zoo.dependencies import TheZoo

router = APIRouter()

_TARGETS = get_args(MigrateOptions.model_fields["to"].annotation)


@router.get("/migrate")
def show_config_form(request: Request, example: bool = False) -> Response:
    fields = {"config": examples.CONFIG.read_text(encoding="utf-8")} if example else {}
    return render(request, "migrate.html", targets=_TARGETS, fields=fields, report=None)


@router.post("/migrate")
def submit_config_form(request: Request, zoo: TheZoo, caller: TheCaller, fields: Fields) -> Response:
    try:
        if "config" not in fields:
            raise UsageError("Paste a config first, or load the example.")
        before, lost, _ = fields["config"].partition("\N{REPLACEMENT CHARACTER}")
        if lost:
            line = before.count("\n") + 1
            raise UsageError(f"Line {line} has {lost} in place of a byte that was not UTF-8. Retype that character.")
        options = {name: fields.get(name) for name in MigrateOptions.model_fields if name != "to"}
        report = migrate_body(zoo, caller, fields["config"].encode(), fields.get("to", ""), options)
    except UnfinishedMigrationError as error:
        error.args = ("Some keys are left to do by hand. Follow the advice in the table below.",)
        return refused(request, "migrate.html", error, targets=_TARGETS, fields=fields, report=error.report)
    except BlockportError as error:
        return refused(request, "migrate.html", error, targets=_TARGETS, fields=fields, report=None)
    return render(request, "migrate.html", targets=_TARGETS, fields=fields, report=report)
