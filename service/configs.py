"""This route migrates a config. That needs no weights, so it answers at once and starts no job."""

from typing import Annotated

import anyio
from fastapi import APIRouter, Query, Request
from pydantic import ConfigDict, Field, JsonValue, ValidationError

from blockport.converters.core.option_names import options_as_fields
from blockport.converters.core.report import MigrationReport
from blockport.converters.io.documents import decode_text, dump_json, parse_document
from blockport.converters.operations.migration.migrate import migrate_text, require_finished
from blockport.converters.operations.migration.options import MigrateOptions
from blockport.errors import ConfigError, UsageError
from blockport.service.access.caller import Caller
from blockport.service.access.guard import TheCaller
from blockport.service.http.problems import declared
from blockport.service.zoo.catalogue import Zoo
from blockport.service.zoo.dependencies import TheZoo
from blockport.service.zoo.names import parse_reference

router = APIRouter(prefix="/v1", tags=["configs"])

_NAME = "the config"
_SHAPES = 'Send the config as the body and add `?to=FORMAT` to the URL, or send JSON: {"config": ..., "to": FORMAT}.'
_Option = Annotated[str | None, Query(description="Goes with `to`, and means what the field of this name does.")]


class MigrationRequest(MigrateOptions):
    model_config = ConfigDict(defer_build=False)

    config: str | dict[str, JsonValue] = Field(description="The text of a YAML or JSON file, or its data.")


def _body_schema() -> dict[str, object]:
    schema = MigrationRequest.model_json_schema()
    del schema["$defs"]
    schema["properties"]["config"]["anyOf"] = [{"type": "string"}, {"type": "object"}]
    content = {"application/json": {"schema": schema}, "application/yaml": {"schema": {"type": "string"}}}
    return {"requestBody": {"required": True, "content": content}}


@router.post(
    "/configs/migrate",
    openapi_extra=_body_schema(),
    responses=declared({413: "The config is too large.", 422: "It is invalid, unfit for the target, or unfinished."}),
)
async def migrate_config(
    zoo: TheZoo,
    caller: TheCaller,
    request: Request,
    to: Annotated[str | None, Query(description="With this, the body is the config itself, of any type.")] = None,
    code_date: _Option = None,
    gpus: _Option = None,
    pretrained: _Option = None,
    strict: _Option = None,
) -> MigrationReport:
    """Rewrite a training or dataset config, a `model` section or checkpoint metadata, and list the changes."""
    body, query = (
        await request.body(),
        {"code_date": code_date, "gpus": gpus, "pretrained": pretrained, "strict": strict},
    )
    return await anyio.to_thread.run_sync(migrate_body, zoo, caller, body, to, query)


def migrate_body(
    zoo: Zoo, caller: Caller, body: bytes, to: str | None, query: dict[str, str | None]
) -> MigrationReport:
    """No path in the config is ever opened. `pretrained` names a model of the zoo that the caller may read."""
    zoo.limits.check("max_config_size", len(body))
    options: MigrateOptions
    if to is not None:
        options, text = MigrateOptions.parse(to=to, **query), decode_text(body, _NAME)
    else:
        options = request = _unwrap(body, {name: value for name, value in query.items() if value is not None})
        text = request.config if isinstance(request.config, str) else dump_json(request.config)
        # A file's text may still have its byte-order mark and line ends when it arrives inside JSON.
        text = decode_text(text.encode(), _NAME)
    if options.pretrained is None:
        with options_as_fields():
            report = migrate_text(text, _NAME, options)
    else:
        report = _migrate_onto(options.pretrained, zoo, caller, text, options)
    if options.strict:
        require_finished(report)
    return report


def _migrate_onto(reference: str, zoo: Zoo, caller: Caller, text: str, options: MigrateOptions) -> MigrationReport:
    try:
        model, _ = parse_reference(reference)
    except UsageError:
        raise UsageError(
            f"pretrained: the service reads no folder, so {reference!r:.200} must name one of its models. Upload the "
            "checkpoint and write owner/name, or run `blockport migrate-config` where the checkpoint is."
        ) from None
    caller.require("read", model.owner)
    with zoo.data.workspace() as workspace:
        report = migrate_text(text, _NAME, options, checkpoint=zoo.check_out(reference, workspace))
    note = f"Before you launch, download {reference} into the folder that pretrained.path names, or change that path."
    return report.model_copy(update={"notes": [*report.notes, note]})


def _unwrap(body: bytes, query: dict[str, str]) -> MigrationRequest:
    try:
        document = parse_document(decode_text(body, "The body"), "The body", json_only=True)
    except ConfigError as error:
        raise UsageError(f"{error} {_SHAPES}") from None
    if not {"config", "to"} <= document.keys():
        raise UsageError(_SHAPES)
    if not isinstance(document["config"], str | dict):
        raise UsageError(f"config: Expected the text of a file, or an object. {_SHAPES}")
    try:
        return MigrationRequest.model_validate(query | document)
    except ValidationError as error:
        first = error.errors()[0]
        field = ascii(first["loc"][0] if first["loc"] else "body")[1:-1]
        raise UsageError(f"{field}: {first['msg']}. Correct that field, and send the request again.") from None
