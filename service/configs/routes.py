"""This route migrates a config. That needs no weights, so it answers at once and starts no job."""

from functools import partial
from typing import Annotated

import anyio
from fastapi import APIRouter, Query, Request

from blockport.converters.core.report import MigrationReport
from blockport.errors import UsageError
from blockport.service.access.caller import Caller
from blockport.service.access.guard import TheCaller
from blockport.service.configs.work import MigrationRequest, migrate, read_request
from blockport.service.http.problems import declared
from blockport.service.zoo.catalogue import Zoo
from blockport.service.zoo.dependencies import TheZoo
from blockport.service.zoo.names import parse_reference

router = APIRouter(prefix="/v1", tags=["configs"])

_Option = Annotated[str | None, Query(description="Goes with `to`, and means what the field of this name does.")]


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
    text, options = zoo.pool.call(partial(read_request, body, to, query))
    if (reference := options.pretrained) is None:
        return zoo.pool.call(partial(migrate, text, options, None))
    try:
        model, _ = parse_reference(reference)
    except UsageError:
        raise UsageError(
            f"pretrained: the service reads no folder, so {reference!r:.200} must name one of its models. Upload the "
            "checkpoint and write owner/name, or run `blockport migrate-config` where the checkpoint is."
        ) from None
    caller.require("read", model.owner)
    with zoo.data.workspace() as workspace:
        return zoo.pool.call(partial(migrate, text, options, zoo.check_out(reference, workspace)))
