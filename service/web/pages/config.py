"""This page migrates a config that the user pastes."""

from functools import partial
from typing import get_args

from fastapi import APIRouter, Request, Response

from blockport.converters.core.report import MigrationReport
from blockport.converters.operations.migration.options import MigrateOptions
from blockport.errors import BlockportError, UnfinishedMigrationError, UsageError
from blockport.service.access.guard import TheCaller
from blockport.service.configs.routes import migrate_body
from blockport.service.http.problems import Problem
from blockport.service.web import examples
from blockport.service.web.rendering import Fields, refused, render
from blockport.service.web.reports import render_changes
from blockport.service.web.texts.config_lines import key_lines, line_of_error
from blockport.service.web.words import target_title
from blockport.service.zoo.catalogue import Zoo
from blockport.service.zoo.dependencies import TheZoo

router = APIRouter()

_TARGETS = {each: target_title(each) for each in get_args(MigrateOptions.model_fields["to"].annotation)}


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
        error.args = ("Some keys are left to do by hand. Follow the advice in the result.",)
        return _show_result(request, zoo, error.report, Problem.of(error))
    except BlockportError as error:
        error.args = (_with_line(zoo, fields.get("config", ""), str(error).removeprefix("the config: ")),)
        return refused(request, "migrate.html", error, targets=_TARGETS, report=None)
    return _show_result(request, zoo, report)


def _show_result(request: Request, zoo: Zoo, report: MigrationReport, problem: Problem | None = None) -> Response:
    lines = zoo.pool.call(partial(key_lines, report.text)) if report.obsolete_keys else {}
    changes = zoo.pool.call(partial(render_changes, report.changes))
    return render(request, "migrate.html", problem, targets=_TARGETS, report=report, lines=lines, changes=changes)


def _with_line(zoo: Zoo, text: str, message: str) -> str:
    """A text area does not number its lines, so the line is quoted as well."""
    if (number := zoo.pool.call(partial(line_of_error, text, message))) is None:
        return message
    return f"Line {number}, `{text.splitlines()[number - 1].strip():.80}`: {message}"
