"""This module rewrites a config of any era for one of Fast-LLM's versions, or in the native format."""

import os
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Any

from blockport.converters.core.draft import jsonable
from blockport.converters.core.option_names import option
from blockport.converters.core.options import StrPath
from blockport.converters.core.report import ConfigChange, MigrationReport, Origin
from blockport.converters.formats import native
from blockport.converters.formats.fast_llm.config_writing.write_config import DIALECTS
from blockport.converters.io.documents import dump_json, dump_yaml, parse_document, read_text
from blockport.converters.io.publish import publish_file
from blockport.converters.io.source import Source as Folder
from blockport.converters.io.source import as_source
from blockport.converters.operations.migration import splice, training_keys
from blockport.converters.operations.migration.model_section import migrate_model
from blockport.converters.operations.migration.options import MigrateOptions
from blockport.converters.operations.migration.outcome import Outcome
from blockport.converters.operations.migration.output import check_output
from blockport.converters.operations.migration.shapes import Source, identify
from blockport.converters.operations.migration.training.config import LocalFiles
from blockport.converters.operations.migration.training.datasets import is_dataset_config
from blockport.converters.operations.migration.training_config import migrate_dataset_file, migrate_training_config
from blockport.errors import ConfigError, UnfinishedMigrationError, UsageError

_NO_FILES = LocalFiles()


def migrate_config(
    source: StrPath | Mapping[str, Any],
    *,
    to: str,
    output: StrPath | None = None,
    overwrite: bool = False,
    code_date: date | str | None = None,
    gpus: int | None = None,
    pretrained: StrPath | None = None,
    strict: bool = False,
) -> MigrationReport:
    """Migrate a training config, a part of one, a dataset's config or checkpoint metadata, given as a file or as data.

    The report holds the result as `text` and as `config`. With `output`, it is also written to that file.

    For a training config and the target `fast-llm`, `gpus` is the number of GPUs that will train, and `pretrained` the
    folder of the migrated checkpoint to start from. With `strict`, anything left in the report's `obsolete_keys` raises
    `UnfinishedMigrationError`, after `output` has been written.
    """
    path = None if pretrained is None else os.fspath(pretrained)
    options = MigrateOptions.parse(to=to, code_date=code_date, gpus=gpus, pretrained=path, strict=strict)
    if isinstance(source, Mapping):
        name, text, files = "the config", dump_yaml(jsonable(dict(source))), LocalFiles((Path(),))
    else:
        name, text, files = str(source), read_text(as_source(source)), LocalFiles((Path(), Path(source).parent))
    as_json = {".json": True, ".yaml": False, ".yml": False}.get("" if output is None else Path(output).suffix)
    checkpoint = as_source(path) if path else None
    report = migrate_text(text, name, options, as_json=as_json, files=files, checkpoint=checkpoint)
    if output is not None:
        check_output(Path(output), None if isinstance(source, Mapping) else Path(source), files.found)
        publish_file(Path(output), report.text.encode(), overwrite=overwrite)
    if options.strict:
        require_finished(report)
    return report


def require_finished(report: MigrationReport) -> None:
    if report.obsolete_keys:
        left = " ".join(f"{key}: {advice}" for key, advice in report.obsolete_keys.items())
        raise UnfinishedMigrationError(f"{report.source.path}: some keys are left to do by hand. {left}", report)


def migrate_text(
    text: str,
    name: str,
    options: MigrateOptions,
    *,
    as_json: bool | None = None,
    files: LocalFiles = _NO_FILES,
    checkpoint: Folder | None = None,
) -> MigrationReport:
    """Migrate the text of a config. Unless `as_json` is given, JSON stays JSON and YAML stays YAML.

    Nothing is read but `files`, and `checkpoint`, which holds the model that `options.pretrained` names. The caller
    sees to `options.strict`.
    """
    document, partial = parse_document(text, name), False
    if is_dataset_config(document):
        if options.to != "fast-llm":
            raise UsageError(f"{name} is a dataset's config, which needs migrating only for 0.4. Choose fast-llm.")
        _refuse_pretrained(options, name)
        outcome = migrate_dataset_file(document, name, files)
    else:
        source = identify(document, name, has_pretrained=options.pretrained is not None)
        partial = source.partial
        if source.kind == "training" and options.to == "fast-llm":
            outcome = migrate_training_config(source, options, files, checkpoint)
        else:
            _refuse_pretrained(options, name)
            if source.kind == "native" and partial:
                return _leave_partial(source, text, options)
            outcome = migrate_model(source, options)

    kind, dialect = outcome.origin.format, DIALECTS.get(options.to)
    refused = training_keys.obsolete_keys(outcome.document, dialect) if kind == "training" and dialect else {}
    # A section that is left to do still has its old keys, and removing them would change the run.
    waiting = tuple(f"{section}." for section in outcome.to_do)
    refused = {key: advice for key, advice in refused.items() if not key.startswith(waiting)}
    afresh = [] if kind == "dataset" else ["model.base_model" if kind == "training" and dialect else ""]
    return MigrationReport(
        source=outcome.origin,
        target=options.to,
        partial=partial,
        text=_write(text, document, outcome, as_json, afresh),
        config=jsonable(outcome.document),
        changes=outcome.changes,
        obsolete_keys=refused | outcome.to_do,
        notes=outcome.notes,
        warnings=outcome.warnings,
        gpus=outcome.gpus,
        tokens_per_step=outcome.tokens_per_step,
    )


def _refuse_pretrained(options: MigrateOptions, name: str) -> None:
    if options.pretrained is not None:
        raise UsageError(
            f"{name}: {option('pretrained')} applies only to a training config and the target fast-llm. Leave it out."
        )


def _write(text: str, old: dict[str, Any], outcome: Outcome, as_json: bool | None, afresh: list[str]) -> str:
    """Return the migrated file. The sections in `afresh` are not edited key by key."""
    was_json = text.lstrip().startswith("{")
    as_json = was_json if as_json is None else as_json
    if as_json == was_json and not outcome.changes and jsonable(outcome.document) == jsonable(old):
        return text
    if as_json or was_json:
        return dump_json(jsonable(outcome.document)) if as_json else dump_yaml(outcome.document)
    return splice.rewrite(text, outcome.document, _moves(outcome.changes), replace=afresh)


def _moves(changes: list[ConfigChange]) -> splice.Moves:
    moves: dict[str, list[str]] = {}
    for change in changes:
        moves.setdefault(change.source or "", []).extend(filter(None, [change.target]))
    # The `batch` section is gone, so the comments of its dropped keys go to the section that replaces it.
    return {old: new or ["data"] * old.startswith("batch.") for old, new in moves.items()}


def _leave_partial(source: Source, text: str, options: MigrateOptions) -> MigrationReport:
    if options.to != "blockport":
        raise ConfigError(
            f"{source.model.name}: a partial native config cannot be migrated. Migrate the one it was made from."
        )
    origin = Origin(path=source.model.name, format=source.kind, era=str(native.FORMAT_VERSION))
    return MigrationReport(source=origin, target=options.to, partial=True, text=text, config=jsonable(source.document))
