"""This module applies the rules for every section of a training config outside `model`, in the order that they need."""

from typing import Any

from blockport.converters.core.draft import Draft, leaves
from blockport.converters.operations.migration.training import datasets, evaluators, sampling
from blockport.converters.operations.migration.training.batch_size import migrate_batch
from blockport.converters.operations.migration.training.checkpoints import migrate_saving
from blockport.converters.operations.migration.training.config import NO_SUCH_SETTING, TrainingConfig, drop_if_empty
from blockport.converters.operations.migration.training.legacy_data import migrate_legacy_data

_ONLY_IN_0_4 = (
    *("data.micro_batch_size", "data.maximum_document_length", "schedule.micro_batch_splits"),
    *("schedule.depth_first_micro_batches", "schedule.breadth_first_micro_batches"),
)
_ONLY_BEFORE_0_4 = (
    *("data.format", "data.path", "data.split", "data.sampling", "data.tokenizer"),
    *("training.validation", "training.evaluations", "training.test_iters"),
)


def is_old(source: Draft, era: str) -> bool:
    """Return whether a config was written before 0.4. `era` is what its model section alone suggests."""
    if "batch" in source:
        return True
    return not any(key in source for key in _ONLY_IN_0_4) and (
        era != "0.4" or any(key in source for key in _ONLY_BEFORE_0_4)
    )


def migrate_sections(
    config: TrainingConfig, source: Draft, gpus: int | None, inherited: dict[str, Any]
) -> tuple[int, int] | None:
    """Migrate `config` in place, and return the number of GPUs and the tokens per step if they are known.

    `source` is the config as it was written, and `inherited` the `distributed` section that it takes from `pretrained`.
    """
    settings, launch = config.settings, None
    if "hybrid_ssm" in (kind := str(settings.get("type"))):
        settings.set("type", kind.replace("hybrid_ssm", "gpt"), "Hybrids are now of type gpt.")
    settings.drop(["schedule.data_batch_warn_time_ms", "schedule.estimate_critical_batch"], NO_SUCH_SETTING)
    if settings.get("profiling.ranks") not in (None, [], "set()"):
        config.to_do["profiling.ranks"] = "0.4 crashes on any value of this key. Remove it to profile all ranks."
    else:
        settings.drop("profiling.ranks", "It is the default, and 0.4 crashes on any value of this key.")
    with config.attempt("data.sampling"):
        sampling.migrate_sampling(config)
    with config.attempt("training.evaluators"):
        evaluators.flatten_evaluators(config)
    with config.attempt("data.datasets"):
        datasets.rename_phases(settings)
        migrate_legacy_data(config, evaluators.datasets_in_use(settings))
        datasets.migrate_datasets(config)
        evaluators.name_datasets(config)
        settings.drop("data.tokenizer", "Only fim datasets and lm_eval need one, and they now name their own.")
    with config.attempt("training.export"):
        migrate_saving(config)

    # A file with neither section is only a part of a config, so the defaults of its batch are not ours to write.
    if config.is_old and ("batch" in settings or "data" in source):
        sampling.explain_packing(config, source)
        with config.attempt("batch"):
            launch = migrate_batch(config, gpus, Draft.of(inherited, config.log))
            if "batch.batch_size" not in config.to_do:
                sampling.drop_switches(config)
                _fit_positions(config, source)
    for section in ("schedule", "data", "training"):
        if source.get(section):
            drop_if_empty(settings, section)
    if settings.get("model.base_model.head.losses.dpo.type") == "dpo":
        config.to_do["model.base_model.head.losses.dpo"] = (
            "0.4 accepts this loss but cannot load preference spans, so it stops at launch. Run DPO on 0.3."
        )
    return launch


def _fit_positions(config: TrainingConfig, source: Draft) -> None:
    """Every version refuses a table of learned positions that is shorter than the sequences."""
    settings, key = config.settings, "model.base_model.embeddings.num_position_embeddings"
    if not settings.get("model.base_model.embeddings.position_embeddings.enabled") or key not in settings:
        return
    positions, length = settings.count(key, 1), settings.count("data.maximum_document_length", 1)
    if positions >= length:
        return
    problem = f"The model learns {positions} positions, fewer than the {length} tokens of a sequence"
    if any(path[-1] in ("max_position_embeddings", "num_position_embeddings") for path, _ in leaves(source.tree)):
        config.to_do[key] = f"{problem}. Raise this number, or lower data.maximum_document_length."
    else:
        settings.set(key, length, "The default is too small for the sequence length.")
        config.log.warn(
            f"{problem}, so the old code refused this config too. num_position_embeddings is now {length}. If the "
            "architecture was given in another file or on the command line, add it here and migrate again."
        )
