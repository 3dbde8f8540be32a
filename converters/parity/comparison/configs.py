"""This module compares the configs of two checkpoints without running either model."""

from itertools import chain

from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.core.report import Check
from blockport.converters.core.settings import differing_values
from blockport.converters.parity.comparison.findings import Findings, Location, some
from blockport.converters.parity.comparison.identity import Identity
from blockport.converters.parity.comparison.settings import differing_settings
from blockport.converters.parity.comparison.thresholds import differing_thresholds
from blockport.converters.parity.execution import parts
from blockport.converters.parity.execution.parts import Sublayer
from blockport.converters.rewrites.common import WORDS
from blockport.model.config import VisionEncoderConfig
from blockport.model.config.base import dotted
from blockport.model.config.latent_attention import AnyAttentionConfig

_DECISIVE = ("mixer.window_size", "mixer.causal", "mixer.rotary.theta", "mlp.activation", "mlp.experts_per_token")
"""A change in one of these settings always changes the model. A change of scale or layout may be undone by weights."""


def check_sizes(first: Checkpoint, second: Checkpoint) -> Check | None:
    """Return a failure if the two cannot even be given the same input."""
    for what, sizes in (
        ("hidden size", [each.config.hidden_size for each in (first, second)]),
        ("vocabulary size", [each.config.embeddings.vocab_size for each in (first, second)]),
    ):
        if sizes[0] != sizes[1]:
            detail = f"The two differ in {what}: {sizes[0]} and {sizes[1]}."
            return Check(status="failed", detail=detail, sublayer="embeddings", tensors=[WORDS])
    if problem := _differing_images(first.config.vision_encoder, second.config.vision_encoder):
        return Check(status="failed", detail=problem, stack="vision_encoder", sublayer="patches")
    return None


def _differing_images(first: VisionEncoderConfig | None, second: VisionEncoderConfig | None) -> str | None:
    """Say how two models differ in the images that they take. Any image token can stand for one that is not stated."""
    if not (first and second):
        return f"Only the {'first' if first else 'second'} has a vision encoder." if first or second else None

    def outline(vision: VisionEncoderConfig) -> dict[str, object]:
        return {
            "hidden_size": vision.hidden_size,
            "patch size": f"{vision.embeddings.patch_height} x {vision.embeddings.patch_width}",
            "merger.size": vision.merger and vision.merger.size,
            "image_token_index": None not in (first.image_token_index, second.image_token_index) and vision.image_token,
            "normalization": vision.normalization,
        }

    found = [f"{dotted(path)}: {a} and {b}" for path, a, b in differing_values(outline(first), outline(second))]
    return f"The two vision encoders differ in {some(found, '; ')}." if found else None


def check_configs(
    first: Checkpoint, second: Checkpoint, identity: Identity, findings: Findings, skipped: Check
) -> Check:
    """Stand in for a `logits` check that was skipped. Configs can show a difference, but never that there is none."""
    identity.record_all(findings)
    settings = differing_settings(parts.embeddings(first), parts.embeddings(second))
    branches = parts.branches(first), parts.branches(second)
    for mine, theirs in chain(parts.align_encoders(first, second), *map(parts.align, *branches)):
        if mine and theirs and mine.block is None:
            settings += [f"{mine.kind}.{each}" for each in differing_settings(mine, theirs)]
        elif mine and theirs:
            settings += _compare(mine, theirs, findings)
        elif (alone := mine or theirs) and alone.kind != "output_scale" and not parts.is_filler(alone):
            findings.fail(Location.of(alone), f"only the {'first' if mine else 'second'} has it")
    if (counts := [len(each) for each in branches])[0] != counts[1]:
        findings.fail(Location("head"), f"one has {counts[0]} prediction heads and the other {counts[1]}")
    if findings.failed:
        return findings.conclude("")

    settings += [f"head.{each}" for each in differing_settings(parts.heads(first)[0], parts.heads(second)[0])]
    settings = list(dict.fromkeys(settings))
    detail = "Some parts are not identical, and only a run can show that they agree."
    if settings:
        detail += f" These settings differ, which the weights may or may not make up for: {some(settings, '; ')}."
    return skipped.model_copy(update={"detail": f"{detail} {skipped.detail}", "settings": settings})


def _compare(first: Sublayer, second: Sublayer, findings: Findings) -> list[str]:
    """Record a difference that is certain, and return all the settings that differ."""
    if parts.is_filler(first) and parts.is_filler(second):
        return []
    settings = differing_settings(first, second)
    decisive = [path for each in settings if (path := each.partition(":")[0]) in _DECISIVE]
    # One kind of SSM may be rewritten as another, but none as attention.
    if isinstance(first.config.mixer, AnyAttentionConfig) != isinstance(second.config.mixer, AnyAttentionConfig):
        decisive.append("mixer.type")
    if decisive := decisive + differing_thresholds(first, second):
        findings.fail(Location.of(first), f"{decisive[0]} is not the same", lambda: ([], settings))
    return settings
