"""This module migrates a whole training config, or the config of one dataset, for Fast-LLM 0.4."""

from typing import Any

from blockport.converters.core.draft import Draft, leaves
from blockport.converters.core.log import ConversionLog
from blockport.converters.core.report import Origin
from blockport.converters.io.source import Source as Folder
from blockport.converters.operations.migration.model_section import migrate_model
from blockport.converters.operations.migration.options import MigrateOptions
from blockport.converters.operations.migration.outcome import Outcome
from blockport.converters.operations.migration.overrides import Overrides
from blockport.converters.operations.migration.pretrained import Pretrained, read_pretrained
from blockport.converters.operations.migration.shapes import Source, identify
from blockport.converters.operations.migration.training.checkpoints import migrate_pretrained
from blockport.converters.operations.migration.training.config import LocalFiles, TrainingConfig, draft_of
from blockport.converters.operations.migration.training.datasets import migrate_dataset_config
from blockport.converters.operations.migration.training.sections import is_old, migrate_sections
from blockport.errors import BlockportError


def migrate_training_config(
    source: Source, options: MigrateOptions, files: LocalFiles, checkpoint: Folder | None
) -> Outcome:
    """`checkpoint` is where to read the model that `options.pretrained` names."""
    outcome, config, model = _migrate_with_pretrained(source, options, files, checkpoint, was_old=False)
    written, gpus = draft_of(source.document, source.model.name), options.gpus
    if checkpoint and model and model.world_size and not (gpus or written.get("model.distributed.world_size")):
        gpus = model.world_size
        config.log.note(f"The number of GPUs, {gpus}, is the world size that {options.pretrained} records.")
    inherited = model.distributed if model and written.get("pretrained.load_config") == "fast_llm" else {}
    launch = migrate_sections(config, written, gpus, inherited)
    outcome.gpus, outcome.tokens_per_step = launch or (None, None)
    _add(outcome, config)

    references = outcome.document.get("reference_models")
    for name, entry in references.items() if isinstance(references, dict) else ():
        if isinstance(entry, dict) and ("model" in entry or written.get(f"reference_models.{name}.pretrained.path")):
            _migrate_reference(outcome, name, options, files, was_old=config.is_old)
    return outcome


def migrate_dataset_file(document: dict[str, Any], name: str, files: LocalFiles) -> Outcome:
    config = TrainingConfig(draft_of(document, name), files, is_old=False)
    migrate_dataset_config(config)
    era = "0.4" if config.settings.plain() == document else "before 0.4"
    outcome = Outcome(Origin(path=name, format="dataset", era=era), document)
    _add(outcome, config)
    return outcome


def _migrate_with_pretrained(
    source: Source, options: MigrateOptions, files: LocalFiles, checkpoint: Folder | None, *, was_old: bool
) -> tuple[Outcome, TrainingConfig, Pretrained | None]:
    """Migrate the sections `model` and `pretrained`. The changes to the second are still in the returned config."""
    name = source.model.name
    written, unread = draft_of(source.document, name), None
    model = read_pretrained(checkpoint, options) if checkpoint else None
    if model is None and (folder := files.find(written.get("pretrained.path"))):
        try:
            model = read_pretrained(folder, options)
        except BlockportError as error:
            unread = f"The pretrained model could not be read, so its blocks are not known. {error}"
    overrides = None
    if source.partial:
        stated = Draft.of(source.model.base_model, ConversionLog(name))
        is_hybrid = source.model.model_type == "hybrid_ssm"
        overrides = Overrides(stated, model, str(written.get("pretrained.format")), is_hybrid)
    outcome = migrate_model(source, options, overrides)
    outcome.warnings += filter(None, [unread])

    old = was_old or is_old(written, outcome.origin.era)
    settings = draft_of(outcome.document, name)
    types = [leaf.value for path, leaf in leaves(settings.node("model") or {}) if path[-1:] == ("type",)]
    config = TrainingConfig(settings, files, old, has_mamba="mamba" in types or bool(model and model.has_mamba))
    with config.attempt("pretrained"):
        migrate_pretrained(config, model, options.pretrained)
    return outcome, config, model


def _migrate_reference(
    outcome: Outcome, name: str, options: MigrateOptions, files: LocalFiles, *, was_old: bool
) -> None:
    """Migrate one of the `reference_models`, such as a teacher, which has a `model` and a `pretrained` of its own."""
    references, prefix = outcome.document["reference_models"], f"reference_models.{name}"
    source = identify(references[name], f"{outcome.origin.path}: {prefix}")
    own_options = options.model_copy(update={"pretrained": None})
    inner, config, _ = _migrate_with_pretrained(source, own_options, files, None, was_old=was_old)
    _add(inner, config)
    references[name] = inner.document
    for change in inner.changes:
        paths = {key: f"{prefix}.{path}" for key in ("source", "target") if (path := getattr(change, key))}
        outcome.changes.append(change.model_copy(update=paths))
    remedy = f"Convert this model with `blockport convert --to fast-llm`, name the result in {prefix}.pretrained.path"
    for key in inner.to_do:
        outcome.to_do[f"{prefix}.{key}"] = (
            f"This needs a checkpoint that 0.4 can load and that can be read from here. {remedy} of the old config, "
            "and migrate that config again."
        )
    outcome.warnings += [f"{prefix}: {warning}" for warning in inner.warnings]


def _add(outcome: Outcome, config: TrainingConfig) -> None:
    """Add the changes in `config`, which began as the outcome's document."""
    changes = config.settings.changes()
    if changes:
        outcome.document = config.settings.plain()
    # A value that both steps changed is shown once, from its first spelling to its last.
    again = {change.source: change for change in changes if change.source and change.source.startswith("model.")}
    merged = set(again).intersection(change.target for change in outcome.changes)
    outcome.changes = [
        again[change.target].model_copy(update={"source": change.source, "old": change.old})
        if change.target in again
        else change
        for change in outcome.changes
    ] + [change for change in changes if change.source not in merged]
    outcome.to_do |= config.to_do
    outcome.notes += config.log.notes
    outcome.warnings += config.log.warnings
