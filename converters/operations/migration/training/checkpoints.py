"""This module migrates a run's pretrained model, its exports, and the scripts that followed each save."""

from blockport.converters.core.display import setting
from blockport.converters.core.option_names import option
from blockport.converters.operations.migration.pretrained import FORMATS, REMOVED_FORMATS, RENAMED_FORMATS, Pretrained
from blockport.converters.operations.migration.training.config import TrainingConfig


def migrate_pretrained(config: TrainingConfig, model: Pretrained | None, path: str | None) -> None:
    """Migrate the `pretrained` section. `model` is its checkpoint, if readable, and `path` replaces its path."""
    settings = config.settings
    settings.rename({"pretrained.load_weights": "pretrained.model_weights"})
    settings.rename({"pretrained.load_optimizer": "pretrained.optimizer_state"})
    if settings.get("pretrained.format") == "external":
        settings.drop("pretrained.format", "The format is now named after the family.")
        settings.move("pretrained.model_type", "pretrained.format")
    if settings.get("pretrained.load_config") == "architecture":
        settings.set("pretrained.load_config", "model", "0.4 cannot load the architecture alone.")
        config.log.warn(
            "pretrained.load_config is now `model`, which also takes dropout, learning-rate scales and other training "
            "settings from the checkpoint wherever this config does not state them."
        )
    if settings.get("pretrained.load_config") == "fast_llm" and config.is_old:
        config.log.warn(
            "With load_config: fast_llm the run took its parallelism from the checkpoint, and a converted one does not "
            "keep it. State it under model.distributed in the old config, since the batch depends on it."
        )

    stated = settings.typed("pretrained.format", str, "fast_llm")
    name = RENAMED_FORMATS.get(stated, "fast_llm" if stated in REMOVED_FORMATS else stated)
    reason = f"0.4 has no format {stated}."
    if path is not None and model is not None:
        settings.set("pretrained.path", path, "This is the migrated checkpoint.")
        name, reason = model.format, "This is the format in which 0.4 loads that checkpoint."
        if settings.get("pretrained.optimizer_state") and not model.has_optimizer:
            settings.set("pretrained.optimizer_state", False, "The migrated checkpoint has no optimizer state.")
            config.log.warn("pretrained.optimizer_state is now false, since that checkpoint holds weights alone.")
    if name != stated or path is not None:
        settings.set("pretrained.format", name, reason)

    remedy = (
        "Run `blockport convert` on the checkpoint with `--to fast-llm`, and migrate the old config again with "
        f"{option('pretrained')} naming the result."
    )
    is_stale = name != stated or (config.is_old and name in ("fast_llm", "distributed"))
    if (location := settings.get("pretrained.path")) and (model.needs_conversion if model else is_stale):
        config.to_do["pretrained.path"] = (
            f"0.4 cannot load {location}, which is in an older or foreign format. {remedy}"
        )
    elif location and name == "apriel_hybrid_ssm":
        config.to_do["pretrained.path"] = (
            f"0.4 writes {name} but cannot load it: it refuses keys that the format's own config class adds. {remedy}"
        )
    elif name not in FORMATS:
        config.to_do["pretrained.format"] = f"0.4 has no format {name}. Choose one of {', '.join(FORMATS)}."


def migrate_saving(config: TrainingConfig) -> None:
    settings = config.settings
    for section in ("checkpoint", "export"):
        key = f"training.{section}.callback"
        if script := settings.get(f"{key}.script"):
            config.to_do[key] = (
                f"0.4 runs no script after a save, so this is removed. Run {setting(script)} from your own job "
                f"whenever a new folder under {section}/ has its `ok` file."
            )
        settings.drop(key, "0.4 runs no script after a save.")

    key = "training.export.format"
    name = settings.typed(key, str, "fast_llm")
    if name in RENAMED_FORMATS:
        settings.set(key, RENAMED_FORMATS[name], "0.4 has this format under a new name.")
        config.log.note(f"Exports now go to export/{RENAMED_FORMATS[name]}, not export/{name}.")
    elif name in REMOVED_FORMATS:
        settings.set(key, "fast_llm", f"0.4 cannot export {name}.")
        settings.default("training.export.optimizer_state", False, f"Exports in {name} held the weights alone.")
        config.log.warn(
            f"0.4 cannot export {name}, so exports are now in its own format, under export/fast_llm. "
            "Run `blockport convert --to hf` on those that you need in a Hugging Face format."
        )
    elif name not in FORMATS:
        config.to_do[key] = f"0.4 has no format {name}. Choose one of {', '.join(FORMATS)}."
    if settings.get(key) == "apriel_hybrid_ssm":
        _spell_out_pattern(config)


def _spell_out_pattern(config: TrainingConfig) -> None:
    settings, key = config.settings, "model.base_model.decoder.pattern"
    pattern, depth = settings.typed(key, list, []), settings.count("model.base_model.decoder.num_blocks", 0, least=0)
    if 1 < len(pattern) < depth:
        reason = "0.4's apriel_hybrid_ssm export does not repeat a short pattern, and would lose the later layers."
        settings.set(key, (pattern * depth)[:depth], reason)
