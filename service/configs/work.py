"""This part of a migration runs in a child process, so it imports no web framework and no database."""

from pydantic import ConfigDict, Field, JsonValue, ValidationError

from blockport.converters.core.report import MigrationReport
from blockport.converters.io.documents import decode_text, dump_json, parse_document
from blockport.converters.io.source import Source
from blockport.converters.operations.migration.migrate import migrate_text, require_finished
from blockport.converters.operations.migration.options import MigrateOptions
from blockport.errors import ConfigError, UsageError

_NAME = "the config"
_SHAPES = 'Send the config as the body and add `?to=FORMAT` to the URL, or send JSON: {"config": ..., "to": FORMAT}.'


class MigrationRequest(MigrateOptions):
    model_config = ConfigDict(defer_build=False)

    config: str | dict[str, JsonValue] = Field(description="The text of a YAML or JSON file, or its data.")


def read_request(body: bytes, to: str | None, query: dict[str, str | None]) -> tuple[str, MigrateOptions]:
    """Return the config's text and the options. With `to`, the body is the config, and otherwise it holds both."""
    if to is not None:
        options = MigrateOptions.parse(to=to, **query)
        return decode_text(body, _NAME), options
    request = _unwrap(body, {name: value for name, value in query.items() if value is not None})
    text = request.config if isinstance(request.config, str) else dump_json(request.config)
    # A file's text may still have its byte-order mark and line ends when it arrives inside JSON.
    return decode_text(text.encode(), _NAME), request.model_copy(update={"config": ""})


def migrate(text: str, options: MigrateOptions, pretrained: Source | None) -> MigrationReport:
    report = migrate_text(text, _NAME, options, checkpoint=pretrained)
    if pretrained is not None:
        note = (
            f"Before you launch, download {options.pretrained} into the folder that pretrained.path names, "
            "or change that path."
        )
        report = report.model_copy(update={"notes": [*report.notes, note]})
    if options.strict:
        require_finished(report)
    return report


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
