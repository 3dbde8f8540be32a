"""This route migrates a config. That needs no weights, so it answers at once and starts no job."""

from typing import Annotated

import anyio
from fastapi import APIRouter, Query, Request
from pydantic import ConfigDict, Field, JsonValue, ValidationError

from blockport.converters.core.option_names import options_as_fields
from blockport.converters.core.report import MigrationReport
from blockport.converters.io.documents import decode_text, dump_json, parse_document
from blockport.converters.operations.migration.migrate import MigrateOptions, migrate_text
from blockport.errors import ConfigError, UsageError
from blockport.service.http.problems import declared
from blockport.service.infra.limits import Limits
from blockport.service.zoo.dependencies import TheZoo

router = APIRouter(prefix="/v1", tags=["configs"])

_NAME = "the config"
_SHAPES = 'Send the config as the body and add `?to=FORMAT` to the URL, or send JSON: {"config": ..., "to": FORMAT}.'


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
    responses=declared({413: "The config is too large.", 422: "It is invalid, or the target cannot express it."}),
)
async def migrate_config(
    zoo: TheZoo,
    request: Request,
    to: Annotated[str | None, Query(description="With this, the body is the config itself, of any type.")] = None,
    code_date: Annotated[str | None, Query(description="Goes with `to`.")] = None,
) -> MigrationReport:
    """Rewrite a training config, a `model` or `base_model` section or checkpoint metadata, and list the changes."""
    return await anyio.to_thread.run_sync(migrate_body, zoo.limits, await request.body(), to, code_date)


def migrate_body(limits: Limits, body: bytes, to: str | None, code_date: str | None) -> MigrationReport:
    limits.check("max_config_size", len(body))
    options: MigrateOptions
    if to is not None:
        options, text = MigrateOptions.parse(to=to, code_date=code_date), decode_text(body, _NAME)
    else:
        options = request = _unwrap(body, code_date)
        text = request.config if isinstance(request.config, str) else dump_json(request.config)
        # A file's text may still have its byte-order mark and line ends when it arrives inside JSON.
        text = decode_text(text.encode(), _NAME)
    with options_as_fields():
        return migrate_text(text, _NAME, options)


def _unwrap(body: bytes, code_date: str | None) -> MigrationRequest:
    try:
        document = parse_document(decode_text(body, "The body"), "The body", json_only=True)
    except ConfigError as error:
        raise UsageError(f"{error} {_SHAPES}") from None
    if not {"config", "to"} <= document.keys():
        raise UsageError(_SHAPES)
    if not isinstance(document["config"], str | dict):
        raise UsageError(f"config: Expected the text of a file, or an object. {_SHAPES}")
    try:
        return MigrationRequest.model_validate({"code_date": code_date} | document)
    except ValidationError as error:
        first = error.errors()[0]
        field = ascii(first["loc"][0] if first["loc"] else "body")[1:-1]
        raise UsageError(f"{field}: {first['msg']}. Correct that field, and send the request again.") from None
