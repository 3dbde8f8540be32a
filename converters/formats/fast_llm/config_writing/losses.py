"""This module translates the loss options of 0.2 and 0.3 to the named losses of 0.4."""

from blockport.converters.core.draft import Draft
from blockport.converters.formats.fast_llm.versions.dialects import OLD_LOSS_KEYS
from blockport.converters.formats.fast_llm.versions.sections import walk

_REASON = "0.4 lists its losses by name."


def to_named_losses(head: Draft) -> None:
    losses = head.new()

    def add(name: str, kind: str, keys: dict[str, str]) -> None:
        losses.set(f"{name}.type", kind, _REASON, head.sources(*keys)[:1])
        for old, new in keys.items():
            if head.get(old) is not None:
                head.move(old, f"{name}.{new}", losses, _REASON)

    distilled = head.get("distillation_model") is not None
    preferences = head.get("enable_dpo", head.get("dpo_reference_model") is not None)
    label_weight = head.get("language_model_loss_factor", 0 if distilled else 1)
    if head.get("logit_z_loss"):
        add("z_loss", "z_loss", {"logit_z_loss": "weight"})
    if preferences:
        add("dpo", "dpo", {"dpo_reference_model": "reference_model", "dpo_beta": "beta"})
    elif distilled:
        keys = {
            "distillation_model": "reference_model",
            "distillation_loss_factor": "weight",
            "distillation_loss_implementation": "loss_type",
            "teacher_softmax_temperature": "temperature",
        }
        add("distillation", "distillation", keys)
    if label_weight and not preferences and (losses.tree or label_weight != 1):
        add("cross_entropy", "label", {"language_model_loss_factor": "weight"})
    if losses.tree:
        head.put("losses", losses)
    head.drop("cross_entropy_implementation", "0.4 has no such option.")
    head.drop(OLD_LOSS_KEYS, "It leaves the losses at their default.")


def drop_reference_models(extras: Draft) -> None:
    """A checkpoint that names a teacher cannot run without one, so that belongs in a training config."""
    reason = "It needs a reference model, so it belongs in a training config. `migrate-config` keeps it."
    for _, section in walk(extras):
        if section.get("distillation_model") is not None or section.get("dpo_reference_model") is not None:
            section.drop(
                [key for key in OLD_LOSS_KEYS if key not in ("logit_z_loss", "cross_entropy_implementation")], reason
            )
        losses = section.get("losses", {})
        if isinstance(losses, dict) and any(
            "distillation" in str(loss) or "dpo" in str(loss) for loss in losses.values()
        ):
            section.drop("losses", reason)
