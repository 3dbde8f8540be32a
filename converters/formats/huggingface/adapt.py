"""The exact rewrites that bring a model to the nearest config that a family can state."""

from collections.abc import Sequence
from typing import Any

from blockport.converters.core.checkpoint import Checkpoint, Dropped, Weights
from blockport.converters.core.settings import transform
from blockport.converters.formats.huggingface.compare import Difference
from blockport.converters.rewrites import exact as rewrite
from blockport.model.config import AttentionConfig, BlockConfig, MLPConfig, ModelConfig
from blockport.model.config.initialization import ONES
from blockport.model.config.normalization import WeightedNormConfig

_MAX_IDLE_BYTES = 16 << 20
_NORMS = {"mixer": "norm_1", "mlp": "norm_2"}


def simplify(checkpoint: Checkpoint) -> Checkpoint:
    """What every family needs."""
    checkpoint = _drop_idle_parts(rewrite.drop_unused_blocks(rewrite.unshare(checkpoint)))
    return _fold_zero_centring(checkpoint)


def approach(checkpoint: Checkpoint, found: Sequence[Difference]) -> Checkpoint:
    """Remove those differences from the family's config that the weights can absorb."""
    settings = {difference.path[-1] for difference in found}
    for setting, fold in {
        "embedding_scale": rewrite.fold_embedding_scale,
        "logits_scale_factor": rewrite.fold_logit_scale,
        "residual_scale": rewrite.fold_residual_scales,
    }.items():
        if setting in settings:
            checkpoint = fold(checkpoint)
    return _add_zeros(_fold_score_scales(checkpoint, found), found)


def _with(config: ModelConfig, changes: dict[tuple[str, ...], Any]) -> ModelConfig:
    data = config.model_dump()
    for (*parents, name), value in changes.items():
        section = data
        for parent in parents:
            section = section[parent]
        section[name] = value
    return ModelConfig.parse(data)


def _add_zeros(checkpoint: Checkpoint, found: Sequence[Difference]) -> Checkpoint:
    lacking = [
        each for each in found if each.path[-1] == "enabled" and each.path[-2].endswith("bias") and each.second is True
    ]
    if not lacking:
        return checkpoint
    layers = ", ".join(dict.fromkeys(".".join(each.path[:-1]).removesuffix(".bias") for each in lacking))
    checkpoint.ledger.note(f"A bias of zeros was added to {layers}: the target has one there.")
    changes = {("blocks", str(each.block), *each.path): True for each in lacking}
    return rewrite.reconfigure(checkpoint, _with(checkpoint.config, changes))


def _fold_score_scales(checkpoint: Checkpoint, found: Sequence[Difference]) -> Checkpoint:
    """Scores are linear in the queries, so their last layer can take any factor."""
    config, tensors = checkpoint.config, checkpoint.tensors
    changed: Weights = {}
    changes: dict[tuple[str, ...], Any] = {}
    for each in (each for each in found if each.path[-1] == "softmax_scale" and each.block is not None):
        block, prefix = config.blocks[str(each.block)], "".join(f"{part}." for part in each.path[1:-1])
        mixer = block.mixer.leaves()[prefix] if block.mixer else None
        if not isinstance(mixer, AttentionConfig) or mixer.convolution_layer:
            continue
        normed = getattr(mixer.query_norm, "type", "none") != "none"
        if normed and not isinstance(mixer.query_norm, WeightedNormConfig):
            continue
        layers = [f"{use.path}.mixer.{prefix}query" for use in config.uses() if use.name == each.block]
        names = [f"{layer}{'_norm' if normed else ''}.{leaf}" for layer in layers for leaf in ("weight", "bias")]
        changed |= {name: tensors[name].affine(each.first / each.second) for name in names if name in tensors}
        changes["blocks", str(each.block), *each.path] = each.second
    if not changed:
        return checkpoint
    return rewrite.absorb(checkpoint, "this scale of attention scores", _with(config, changes), changed)


def _fold_zero_centring(checkpoint: Checkpoint) -> Checkpoint:
    marker = ONES.replace()

    def uncentre(section: Any) -> Any:
        if isinstance(section, WeightedNormConfig) and section.zero_centered:
            return section.replace(zero_centered=False, weight=section.weight.replace(initialization=marker))
        return section

    config = transform(checkpoint.config, uncentre)
    # Only the config knows the names of its tensors, so each one at stake is found by the object that it was given.
    if not (names := [name for name, spec in config.tensors().items() if spec.initialization is marker]):
        return checkpoint
    changed = {name: checkpoint.tensors[name].affine(shift=1) for name in names}
    return rewrite.absorb(checkpoint, "zero-centred norms", config, changed)


def _drop_idle_parts(checkpoint: Checkpoint) -> Checkpoint:
    """Take out the small frozen parts that add zero, which a format whose blocks need both parts puts in."""
    config = checkpoint.config
    blocks, dropped = dict(config.blocks), list(checkpoint.dropped)
    for name, block in config.blocks.items():
        paths = [use.path for use in config.uses() if use.name == name]
        if not (part := next((part for part in _NORMS if _is_idle(checkpoint, block, paths, part)), None)):
            continue
        blocks[name] = block.replace(**{part: None})
        prefixes = tuple(f"{path}.{module}." for path in paths for module in (part, _NORMS[part]))
        reason = f"It belongs to a frozen {part} whose output is always zero."
        dropped += [Dropped(key, reason, each) for key, each in checkpoint.tensors.items() if key.startswith(prefixes)]
        checkpoint.trace.copy().child("blocks").child(name).drop(part, reason)
        checkpoint.ledger.note(f"The frozen {part} of block `{name}` adds zero, so it was left out.")
    if len(dropped) == len(checkpoint.dropped):
        return checkpoint
    return rewrite.reconfigure(checkpoint.replace(dropped=tuple(dropped)), config.replace(blocks=blocks))


def _is_idle(checkpoint: Checkpoint, block: BlockConfig, paths: list[str], part: str) -> bool:
    section = getattr(block, part)
    if not (block.mixer and block.mlp and isinstance(section, AttentionConfig | MLPConfig)) or section.lr_scale:
        return False
    if getattr(section, "post_norm", None) or getattr(block, f"post_{part}_normalization"):
        return False
    last = tuple(f"{path}.{part}.{'dense' if part == 'mixer' else 'layer_2'}." for path in paths)
    tensors = [tensor for name, tensor in checkpoint.tensors.items() if name.startswith(last)]
    if not tensors or any(tensor.nbytes > _MAX_IDLE_BYTES for tensor in tensors):
        return False
    from blockport.converters.tensors.evaluate import Evaluator

    with Evaluator() as evaluator:
        return not any(evaluator.bits(tensor).any() for tensor in tensors)


def untie(checkpoint: Checkpoint) -> Checkpoint:
    if not checkpoint.config.tied_embedding_weight:
        return checkpoint
    checkpoint.ledger.warn("The target cannot tie its head, so the output matrix is a copy of the embeddings.")
    tensors = {**checkpoint.tensors, rewrite.OUTPUT: checkpoint.tensors[rewrite.WORDS]}
    return checkpoint.replace(config=checkpoint.config.replace(tied_embedding_weight=False), tensors=tensors)


def split_blocks(checkpoint: Checkpoint) -> Checkpoint:
    """Make two blocks of each that has both a mixer and an MLP."""
    config = checkpoint.config
    whole = [name for name, block in config.blocks.items() if block.mixer and block.mlp]
    if not whole or config.prediction_blocks or any(block.output_scale.enabled for block in config.blocks.values()):
        return checkpoint
    blocks: dict[str, BlockConfig] = {}
    pattern: list[str] = []
    tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if not name.startswith("decoder.")}
    trace = checkpoint.trace.copy()
    for use in config.uses():
        halves = {use.name: use.config}
        if use.name in whole:
            second = f"{use.name}_mlp"
            while second in config.blocks:
                second += "_"
            halves = {use.name: use.config.replace(mlp=None), second: use.config.replace(mixer=None)}
            traced = trace.child("blocks")
            traced.tree[second] = traced.child(use.name).tree
        for name, block in halves.items():
            for key in block.tensors(config.hidden_size):
                tensors[f"decoder.{len(pattern)}.{key}"] = checkpoint.tensors[f"{use.path}.{key}"]
            blocks[name] = block
            pattern.append(name)
    checkpoint.ledger.note("Each layer of the target has one part, so blocks with a mixer and an MLP became two.")
    config = config.replace(blocks=blocks, block_pattern=pattern, num_blocks=len(pattern))
    return checkpoint.replace(config=config, tensors=tensors, trace=trace)
