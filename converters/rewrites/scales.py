"""These rewrites fold a constant factor or offset into the weights, for targets that have no setting for it."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from blockport.converters.core.checkpoint import Checkpoint, Weights
from blockport.converters.core.output import UnfitError
from blockport.converters.core.settings import SettingPath, setting_at, transform, with_settings
from blockport.converters.rewrites.common import OUTPUT, POSITIONS, WORDS, absorb
from blockport.converters.tensors.lazy import LazyTensor
from blockport.model.config import AttentionConfig, BlockConfig
from blockport.model.config.base import dotted
from blockport.model.config.initialization import ONES, ZEROS
from blockport.model.config.normalization import (
    NO_NORM,
    FixedRMSNormConfig,
    GatedRMSNormConfig,
    RMSNormConfig,
    WeightedNormConfig,
)
from blockport.model.config.vision import ENCODER


def fold_logit_scale(checkpoint: Checkpoint) -> Checkpoint:
    """Move `logits_scale_factor` into the final norms or, if they have no weights, into an untied output matrix."""
    config, tensors = checkpoint.config, checkpoint.tensors
    scale, norm = config.head.logits_scale_factor, config.head.normalization
    if scale == 1:
        return checkpoint
    head = config.head.replace(logits_scale_factor=1.0)
    norms = [f"{path}.final_norm" for path in config.head_paths()]
    if isinstance(norm, WeightedNormConfig):
        shift = scale - 1 if norm.zero_centered else 0
        changed = {f"{name}.weight": tensors[f"{name}.weight"].affine(scale, shift) for name in norms}
        changed |= {
            f"{name}.bias": tensors[f"{name}.bias"].affine(scale) for name in norms if f"{name}.bias" in tensors
        }
    elif isinstance(norm, FixedRMSNormConfig):
        head = head.replace(normalization=RMSNormConfig(epsilon=norm.epsilon))
        ones = LazyTensor.constant((config.hidden_size,), tensors[WORDS].dtype, 1)
        changed = {f"{name}.weight": ones.affine(scale) for name in norms}
    else:
        changed = {OUTPUT: tensors[WORDS if config.tied_embedding_weight else OUTPUT].affine(scale)}
        if config.tied_embedding_weight:
            checkpoint.log.warn("The output matrix is no longer tied: it had to absorb the logit scale.")
            config = config.replace(tied_embedding_weight=False)
    return absorb(checkpoint, f"a logit scale ({scale:g})", config.replace(head=head), changed)


def fold_embedding_scale(checkpoint: Checkpoint, left: float = 1.0) -> Checkpoint:
    """Move `embedding_scale` into the tables and any image adapter, but for the factor `left` as the setting.

    A tied output matrix grows with the tables, which the logit scale undoes.
    """
    config = checkpoint.config
    scale = config.embeddings.embedding_scale / left
    if scale == 1:
        return checkpoint
    changed = {
        name: checkpoint.tensors[name].affine(scale) for name in (WORDS, POSITIONS) if name in checkpoint.tensors
    }
    if vision := config.vision_encoder:
        if vision.adapter.post_norm:
            raise UnfitError(["the model has an embedding_scale, which the norm after its adapter would undo"])
        last = f"{ENCODER}.adapter.layer_2."
        changed |= {name: each.affine(scale) for name, each in checkpoint.tensors.items() if name.startswith(last)}
    config = config.replace(embeddings=config.embeddings.replace(embedding_scale=left))
    if config.tied_embedding_weight:
        config = config.replace(head=config.head.replace(logits_scale_factor=config.head.logits_scale_factor / scale))
    return absorb(checkpoint, f"an embedding scale ({scale:g})", config, changed)


def fold_residual_scales(checkpoint: Checkpoint) -> Checkpoint:
    """Move each block's `residual_scale` into the last tensors of its mixer and its MLP."""
    config = checkpoint.config
    changed: Weights = {}
    for use in config.uses():
        scale = use.config.residual_scale
        for name, shift in _last_tensors(use.config, config.hidden_size) if scale != 1 else ():
            if (key := f"{use.owner}.{name}") in checkpoint.tensors:
                changed[key] = checkpoint.tensors[key].affine(scale, shift)
    if not changed:
        return checkpoint
    blocks = {name: block.replace(residual_scale=1.0) for name, block in config.blocks.items()}
    return absorb(checkpoint, "a residual scale", config.replace(blocks=blocks), changed)


def _last_tensors(block: BlockConfig, hidden_size: int) -> Iterator[tuple[str, float]]:
    """Yield the tensors in which the outputs of a block's parts are linear, with the shift that scaling each needs."""
    norms = {name: norm for name, norm in block.norms.items() if name.startswith("post") and norm != NO_NORM}
    if block.mixer and "post_mixer_norm" not in norms:
        if (names := block.mixer.output_tensors(hidden_size)) is None:
            raise UnfitError(["a block has a residual_scale, and its mixer declares no `output_modules` to absorb it"])
        yield from ((f"mixer.{name}", 0) for name in names)
    if block.mlp and "post_mlp_norm" not in norms:
        if block.mlp.post_norm:
            norms["mlp.post_norm"] = block.mlp.post_norm
        for prefix, leaf in {} if block.mlp.post_norm else block.mlp.leaves().items():
            if leaf.post_norm:
                norms[f"mlp.{prefix}post_norm"] = leaf.post_norm
            else:
                yield from ((f"mlp.{prefix}{leaf.output_module}.{name}", 0) for name in ("weight", "bias"))
    for name, norm in norms.items():
        if not isinstance(norm, WeightedNormConfig):
            raise UnfitError([f"a block has a residual_scale after its {name}, which has no weights to absorb it"])
        yield f"{name}.weight", block.residual_scale - 1 if norm.zero_centered else 0
        yield f"{name}.bias", 0


def fold_score_scales(checkpoint: Checkpoint, scales: Mapping[SettingPath, float]) -> Checkpoint:
    """Give the attention mixers at these paths another `softmax_scale`, and scale their queries to make up for it.

    A mixer is left alone if its queries do not end in a layer or a norm whose weights can take the factor.
    """
    config, tensors = checkpoint.config, checkpoint.tensors
    changed: Weights = {}
    changes: dict[SettingPath, float] = {}
    for path, scale in scales.items():
        mixer = setting_at(config, path)
        if not isinstance(mixer, AttentionConfig) or mixer.convolution_layer or path[2] == "input_block":
            continue
        if path[0] == ENCODER:
            continue
        factor, norm = mixer.score_scale / scale, mixer.query_norm
        if isinstance(norm, WeightedNormConfig):
            layer, shift = "query_norm", factor - 1 if norm.zero_centered else 0
        elif getattr(norm, "type", "none") == "none":
            layer, shift = "query", 0
        else:
            continue
        _, block, *inner = path
        for module in (dotted([use.owner, *inner, layer]) for use in config.uses() if use.name == block):
            shifts = {f"{module}.weight": shift, f"{module}.bias": 0}
            changed |= {name: tensors[name].affine(factor, shifts[name]) for name in shifts if name in tensors}
        changes[*path, "softmax_scale"] = scale
    if not changed:
        return checkpoint
    return absorb(checkpoint, "this scale of attention scores", with_settings(config, changes), changed)


def fold_zero_centring(checkpoint: Checkpoint) -> Checkpoint:
    """Add one to the weights of each zero-centred norm, which makes it an ordinary norm."""
    return _set_zero_centring(checkpoint, lambda _: True, centred=False)


def zero_centre_norms(checkpoint: Checkpoint) -> Checkpoint:
    """Make every norm zero-centred but the gated ones, which become ordinary. This undoes `fold_zero_centring`."""
    checkpoint = _set_zero_centring(checkpoint, lambda norm: isinstance(norm, GatedRMSNormConfig), centred=False)
    return _set_zero_centring(checkpoint, lambda norm: not isinstance(norm, GatedRMSNormConfig), centred=True)


def _set_zero_centring(checkpoint: Checkpoint, chosen: Callable[[Any], bool], *, centred: bool) -> Checkpoint:
    marker = (ZEROS if centred else ONES).replace()

    def switch(section: Any) -> Any:
        if isinstance(section, WeightedNormConfig) and section.zero_centered != centred and chosen(section):
            return section.replace(zero_centered=centred, weight=section.weight.replace(initialization=marker))
        return section

    config = transform(checkpoint.config, switch)
    # Only the config knows the names of its tensors, so those of the changed norms are found by their marker.
    if not (names := [name for name, spec in config.tensors().items() if spec.initialization is marker]):
        return checkpoint
    changed = {name: checkpoint.tensors[name].affine(shift=-1 if centred else 1) for name in names}
    return absorb(checkpoint, "norms that are not zero-centred" if centred else "zero-centred norms", config, changed)
