"""This module migrates a run's config so that it trains in a new folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from blockport.converters.core.display import setting
from blockport.converters.core.draft import Draft, jsonable, leaves
from blockport.converters.core.report import ConfigChange, MigrationReport
from blockport.converters.formats.fast_llm.metadata import Metadata, read_manifest
from blockport.converters.io.documents import dump_yaml, read_document
from blockport.converters.io.source import LocalSource
from blockport.converters.operations.migration.migrate import migrate_text
from blockport.converters.operations.migration.options import MigrateOptions
from blockport.converters.operations.migration.training.config import LocalFiles, draft_of
from blockport.errors import BlockportError, ConfigError

LAUNCH_CONFIG = "training.yaml"
"""The trainer overwrites config.yaml with a copy that states its own rank, so a second launch could not use that."""

_MODEL = "model.base_model"
_WORLD_SIZE = "model.distributed.world_size"
_CARRIED_DEFAULTS = {
    "parallel_embeddings": True,
    "use_position_embeddings": False,
    "transformer.attention_dropout": 0,
    "transformer.hidden_dropout": 0,
    "transformer.full_precision_residual": False,
    "transformer.mlp_recompute_level": "none",
    "transformer.use_flash_attention": True,
}
"""A migration writes these settings out whenever they are stated, even at these defaults."""


@dataclass(frozen=True)
class Join:
    """These are the metadata of the checkpoint from which a run resumes, before and after its conversion."""

    old: Metadata
    new: Metadata


def metadata_of(step: Path) -> Metadata:
    folder = LocalSource(step)
    return read_manifest(folder, folder.names()).metadata


def migrate_run_config(
    file: Path, old: Path, new: Path, options: MigrateOptions, join: Join | None, named: list[Path]
) -> MigrationReport:
    """Migrate the config of the run in `old`. With `join` it resumes from that checkpoint, and without it starts anew.

    The result names its files by absolute paths, so it can be launched from any folder. Each file that the config
    names, and that is there, is added to `named`.
    """
    name = str(file)
    before = draft_of(read_document(LocalSource(file)), name)
    if not any(section in before for section in ("training", "batch", "data")):
        raise ConfigError(f"{name}: expected a training config, found no `training` section. Give the run's config.")
    files = LocalFiles((*_launch_folder(before, old), Path(), old, file.parent), named)
    to_do = _lean_on_checkpoint(before, join.old, options) if join else {}
    report = migrate_text(dump_yaml(before.plain()), name, options, files=files)
    if options.to == "blockport":  # A native config describes the model alone.
        return report

    after = draft_of(report.config, name)
    after.set("run.experiment_dir", str(new.resolve()), "The run goes on in the new folder.")
    after.drop(["model.distributed.rank", "model.distributed.local_world_size"], "The launcher sets it.")
    _make_paths_absolute(after, files)
    changes = [*_without_model(before.changes()), *report.changes, *after.changes()]
    if join:
        _take_model(after, join.new)
        changes = _without_model(changes)
    return report.model_copy(
        update={
            "text": dump_yaml(after.plain()),
            "config": jsonable(after.plain()),
            "changes": changes,
            "obsolete_keys": report.obsolete_keys | to_do,
            "warnings": report.warnings + after.log.warnings,
        }
    )


def _launch_folder(config: Draft, run: Path) -> list[Path]:
    """Return the folder in which the run was launched, if a relative `experiment_dir` reveals it."""
    stated, found = Path(str(config.get("run.experiment_dir", "/"))).parts, run.absolute()
    return [found.parents[len(stated) - 1]] if stated and found.parts[1:][-len(stated) :] == stated else []


def _lean_on_checkpoint(config: Draft, metadata: Metadata, options: MigrateOptions) -> dict[str, str]:
    """Give the config the whole model that the checkpoint records, and list its own settings that differ from that."""
    recorded = {path: leaf.value for path, leaf in leaves(draft_of(metadata.base_model, metadata.name).tree)}
    stated = {path: leaf.value for path, leaf in leaves(config.detach(_MODEL).tree)}
    to_do = {
        ".".join((_MODEL, *path)): (
            f"The config has {setting(value)} here, and the checkpoint "
            f"{setting(recorded[path]) if path in recorded else 'nothing'}. The new config follows the checkpoint. "
            "To change the setting, edit its model section."
        )
        for path, value in stated.items()
        if jsonable(value) != jsonable(recorded.get(path)) and _matters(".".join(path), value, metadata, options)
    }
    config.set(_MODEL, metadata.base_model)
    reason = "The checkpoint records it."
    if metadata.model_type:
        config.default("model.type", metadata.model_type, reason)
    if config.get("pretrained.load_config") == "fast_llm":
        for section, values in (("distributed", metadata.distributed), ("multi_stage", metadata.multi_stage)):
            for key, value in values.items():
                config.default(f"model.{section}.{key}", value, reason)
    if not metadata.own_shards:
        config.default(_WORLD_SIZE, metadata.distributed.get("world_size", 1), reason)
    config.drop("pretrained", "The run resumes from its checkpoint, and 0.4 would open this model at every launch.")
    return to_do


def _matters(key: str, value: Any, metadata: Metadata, options: MigrateOptions) -> bool:
    """Tell whether a setting would change the checkpoint's model. Metadata omits defaults that a config may state."""

    def migrated(model: Draft) -> Any:
        return migrate_text(dump_yaml({"base_model": model.plain()}), metadata.name, options).config

    model = draft_of(metadata.base_model, metadata.name)
    try:
        if key in _CARRIED_DEFAULTS:
            model.default(key, _CARRIED_DEFAULTS[key])
        before = migrated(model)
        model.set(key, value)
        return bool(migrated(model) != before)
    except BlockportError:
        return True


def _take_model(config: Draft, metadata: Metadata) -> None:
    """Replace the model by that of the converted checkpoint, whose names and values the weights depend on.

    A checkpoint holds no loss that needs a reference model, so those settings stay as the config has them.
    """
    migrated = config.detach(_MODEL)
    config.set(_MODEL, metadata.base_model)
    model = config.section(_MODEL)
    if migrated.get("head.losses"):
        model.put("head.losses", migrated.section("head.losses"))
    for path, leaf in leaves(migrated.tree):
        if path[0] == "decoder" and "distillation" in path[-1]:
            model.put(".".join(path), leaf)


def _without_model(changes: list[ConfigChange]) -> list[ConfigChange]:
    """Leave out the model's changes, which the report of the checkpoint lists."""
    return [each for each in changes if not (each.target or each.source or "").startswith(_MODEL)]


def _make_paths_absolute(config: Draft, files: LocalFiles) -> None:
    def visit(value: Any) -> Any:
        if isinstance(value, list):
            return [visit(each) for each in value]
        if not isinstance(value, dict):
            return value
        new = {key: visit(each) for key, each in value.items()}
        if isinstance(path := value.get("path"), str):
            # A memmap dataset names the stem that its two files share.
            if found := files.find(path):
                new["path"] = str(found.path.absolute())
            elif found := files.find(f"{path}.idx"):
                new["path"] = str(found.path.absolute()).removesuffix(".idx")
            else:
                where = "there" if Path(path).is_absolute() else "from the folder in which you launch"
                config.log.warn(f"{path} was not found from here. Check that the trainer will find it {where}.")
        return new

    def update(key: str, old: Any, new: Any) -> None:
        if isinstance(old, dict) and not any("." in str(name) for name in old):
            for name in old:
                update(f"{key}.{name}", old[name], new[name])
        elif old != new:
            config.set(key, new, "An absolute path holds wherever the job is launched.")

    for key in ("data", "pretrained", "reference_models", "training.evaluators"):
        update(key, config.get(key), visit(config.get(key)))
