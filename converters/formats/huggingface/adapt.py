"""This module chooses the rewrites that bring a model to the nearest config that a family can state."""

from collections.abc import Sequence

from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.formats.huggingface.compare import Difference
from blockport.converters.rewrites import scales
from blockport.converters.rewrites.biases import add_zero_biases
from blockport.converters.rewrites.blocks import drop_fillers, drop_unused_blocks, name_parallel_mixers_by_type
from blockport.converters.rewrites.sharing import unshare

_FOLDS = {"logits_scale_factor": scales.fold_logit_scale, "residual_scale": scales.fold_residual_scales}


def simplify(checkpoint: Checkpoint, *, zero_centred: bool) -> Checkpoint:
    """Apply the rewrites that every family needs, and bring the norms into the form that the family stores."""
    checkpoint = name_parallel_mixers_by_type(drop_fillers(drop_unused_blocks(unshare(checkpoint))))
    return scales.zero_centre_norms(checkpoint) if zero_centred else scales.fold_zero_centring(checkpoint)


def remove_differences(checkpoint: Checkpoint, found: Sequence[Difference]) -> Checkpoint:
    """Remove those differences from the family's config that the weights can absorb."""
    for scale in (each.second for each in found if each.path[-1] == "embedding_scale"):
        checkpoint = scales.fold_embedding_scale(checkpoint, scale)
    for setting, fold in _FOLDS.items():
        if any(each.path[-1] == setting for each in found):
            checkpoint = fold(checkpoint)
    score_scales = {each.full_path[:-1]: each.second for each in found if each.path[-1] == "softmax_scale"}
    enabled = [each.full_path[:-1] for each in found if each.path[-1] == "enabled" and each.second is True]
    biases = [path for path in enabled if path[-1].endswith("bias")]
    return add_zero_biases(scales.fold_score_scales(checkpoint, score_scales), biases, "the target has one there")
