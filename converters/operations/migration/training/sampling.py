"""This module migrates the settings that turn documents into samples, and says where 0.4 does that differently."""

from blockport.converters.core.draft import Draft, leaves
from blockport.converters.operations.migration.training.config import TrainingConfig, drop_if_empty

_SPANS = "use_loss_masking_spans"


def migrate_sampling(config: TrainingConfig) -> None:
    settings = config.settings
    if settings.get("data.sampling.shuffle") == "legacy":
        settings.set("data.sampling.shuffle", "epoch", "0.4 has no legacy shuffling.")
        warn_of_legacy_order(config)
    for key in ("seed", "gpu", "shuffle"):
        if settings.get(f"data.sampling.{key}") is not None:
            settings.move(f"data.sampling.{key}", f"data.{key}")
        settings.drop(f"data.sampling.{key}", "Unset.")
    settings.move("batch.truncate_documents", "data.truncate_documents")
    for old in (f"data.sampling.{_SPANS}", f"data.{_SPANS}"):
        settings.move(old, f"batch.{_SPANS}")
    settings.drop("data.sampling.type", "Unset.")
    drop_if_empty(settings, "data.sampling")


def warn_of_legacy_order(config: TrainingConfig) -> None:
    config.log.warn(
        "Sample order changes: 0.4 lacks the legacy shuffling that this run used, and shuffles the documents of each "
        "epoch anew. A resumed run will see some documents again and miss others."
    )


def explain_packing(config: TrainingConfig, source: Draft) -> None:
    """Warn of each way in which 0.4 builds and scores a batch differently. `source` is the config as it was written."""
    settings, log = config.settings, config.log
    # From November 2025 the switch lay in each mixer.
    switches = [leaf.value for path, leaf in leaves(source.tree) if path[-1] == "cross_document_attention"]
    if False not in switches:
        log.warn(
            "Attention across documents ends: the old run let a token attend to earlier documents in its sequence, and "
            "0.4 keeps attention inside each document. No setting brings it back."
        )
    if config.has_mamba:
        log.warn(
            "A Mamba mixer's state now runs through the whole micro-batch, where it began anew with each sequence. "
            "`cross_document_attention: false` on that mixer resets it at each document, and needs varlen_mamba."
        )
    if _is_random(settings):
        return
    if settings.get(f"batch.{_SPANS}"):
        log.warn(
            "Loss masking stays on, but 0.4 averages the loss over the unmasked tokens of the whole step, where the "
            "old fused loss divided by all tokens. Losses and gradients grow by the ratio of all to unmasked tokens."
        )
    else:
        log.warn(
            "Loss masking can no longer be switched off: the old run ignored any masking spans in its datasets, and "
            "0.4 applies them. If the datasets have spans that you do not want, prepare them again without."
        )
    log.note("0.4 does not train on predicting the first token of a document from the end of the one before.")
    if settings.get("data.truncate_documents") is False:
        log.warn(
            "Sample order changes: whole documents are now packed into a micro-batch and not into each sequence, so "
            "a resumed run does not go on at exactly the same document. Documents longer than "
            "data.maximum_document_length are skipped, where the old limit was one token more."
        )
    else:
        log.note(
            "Sample order: a sample is now a whole micro-batch, so documents are cut at other places, and a blend "
            "switches between its datasets once per micro-batch and not once per sequence."
        )


def drop_switches(config: TrainingConfig) -> None:
    settings = config.settings
    settings.drop("batch.cross_document_attention", "In 0.4 attention never crosses documents.")
    settings.drop(f"batch.{_SPANS}", "0.4 always applies the spans that a dataset has.")
    settings.drop("batch.use_preference_spans", "0.4 takes this from the model's losses.")
    settings.drop("batch.type", "Unset.")
    drop_if_empty(settings, "batch")


def _is_random(settings: Draft) -> bool:
    return bool(settings.get("data.datasets.training.type") == "random")
