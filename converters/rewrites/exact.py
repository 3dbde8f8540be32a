"""Exact rewrites: each gives a model that computes the same logits without some setting that a target lacks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from blockport.converters.core.checkpoint import Checkpoint, UnfitError, Weights
from blockport.converters.core.draft import TENSORS, Draft, leaves
from blockport.converters.core.settings import transform
from blockport.converters.tensors.lazy import LazyTensor
from blockport.model.config import AffineLinearConfig, BlockConfig, CausalConv1dConfig, ModelConfig
from blockport.model.config.base import Config
from blockport.model.config.normalization import NO_NORM, FixedRMSNormConfig, RMSNormConfig, WeightedNormConfig

WORDS = "embeddings.word_embeddings_weight"
POSITIONS = "embeddings.position_embeddings_weight"
OUTPUT = "head.output_weights"


def reconfigure(checkpoint: Checkpoint, config: ModelConfig) -> Checkpoint:
    """Take a config that has more tensors. The new ones are zero."""
    config = config.resolve(partial=True)
    dtype = checkpoint.tensors[WORDS].dtype
    specs = config.tensors()

    def complete(tensors: Weights) -> Weights:
        def zeros(name: str) -> LazyTensor:
            sibling = tensors.get(name.removesuffix("bias") + "weight")
            return LazyTensor.constant(specs[name].shape, sibling.dtype if sibling else dtype)

        return {name: tensors.get(name) or zeros(name) for name in specs}

    moments = {shard: complete(tensors) for shard, tensors in checkpoint.moments.items()}
    return checkpoint.replace(config=config, tensors=complete(checkpoint.tensors), moments=moments)


def absorb(checkpoint: Checkpoint, setting: str, config: ModelConfig, changed: Weights) -> Checkpoint:
    """Take weights that now do what a setting did."""
    if checkpoint.moments:
        raise UnfitError([f"the weights must absorb {setting}, so their Adam moments cannot be kept"])
    checkpoint.ledger.note(
        f"The target lacks {setting}, so it was folded into {', '.join(list(changed)[:4])}"
        f"{' and others' if len(changed) > 4 else ''}, in float32 where the stored type would round."
    )
    _trace_into_tensors(checkpoint, config, f"The target lacks {setting}, so it is folded into the weights.")
    return reconfigure(checkpoint.replace(tensors={**checkpoint.tensors, **changed}), config)


def _trace_into_tensors(checkpoint: Checkpoint, config: ModelConfig, reason: str) -> None:
    """Record that the tensors took over every setting which has another value in the new config."""
    after = dict(leaves(Draft.of(config.model_dump(), checkpoint.ledger).tree))
    for path, leaf in leaves(checkpoint.draft().tree):
        if path in after and after[path].value != leaf.value and "initialization" not in path:
            checkpoint.ledger.keep(leaf.sources, TENSORS, reason)


def unshare(checkpoint: Checkpoint) -> Checkpoint:
    """Give every use of a shared block its own copy."""
    config = checkpoint.config
    copies = [use for use in config.uses() if use.owner != use.path]
    if not any(block.share_weights for block in config.blocks.values()):
        return checkpoint
    for name in dict.fromkeys(use.name for use in copies):
        checkpoint.ledger.warn(
            f"The target cannot share weights, so block `{name}` was unrolled into "
            f"{1 + sum(use.name == name for use in copies)} equal copies. Training would let them drift apart."
        )
    names = [(use, name) for use in copies for name in use.config.tensors(config.hidden_size)]
    tensors = {f"{use.path}.{name}": checkpoint.tensors[f"{use.owner}.{name}"] for use, name in names}
    blocks = {name: block.replace(share_weights=False) for name, block in config.blocks.items()}
    _trace_into_tensors(checkpoint, config.replace(blocks=blocks), "Each use of the block has a copy of its weights.")
    return reconfigure(checkpoint.replace(tensors={**checkpoint.tensors, **tensors}), config.replace(blocks=blocks))


def with_bias(layer: AffineLinearConfig | CausalConv1dConfig) -> Any:
    return layer.replace(bias=layer.bias.replace(enabled=True))


def add_zero_biases(checkpoint: Checkpoint, needed: Callable[[Config], Iterable[str]], why: str) -> Checkpoint:
    """Give a zero bias to the layers that `needed` names in each section, where they have none."""
    added: list[str] = []

    def switch_on(section: Config) -> Config:
        fields = [field for field in needed(section) if not getattr(section, field).bias.enabled]
        added.extend(fields)
        return section.replace(**{field: with_bias(getattr(section, field)) for field in fields})

    config = transform(checkpoint.config, switch_on)
    if not added:
        return checkpoint
    checkpoint.ledger.note(f"A bias of zeros was added to {', '.join(dict.fromkeys(added))}: {why}.")
    return reconfigure(checkpoint, config)


def all_if_any_biased(section: Config, fields: Sequence[str]) -> Sequence[str]:
    return fields if any(getattr(section, field).bias.enabled for field in fields) else ()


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
            checkpoint.ledger.warn("The output matrix is no longer tied: it had to absorb the logit scale.")
            config = config.replace(tied_embedding_weight=False)
    return absorb(checkpoint, f"a logit scale ({scale:g})", config.replace(head=head), changed)


def fold_embedding_scale(checkpoint: Checkpoint) -> Checkpoint:
    """Move `embedding_scale` into the tables. A tied output matrix grows with them, which the logit scale undoes."""
    config = checkpoint.config
    scale = config.embeddings.embedding_scale
    if scale == 1:
        return checkpoint
    changed = {
        name: checkpoint.tensors[name].affine(scale) for name in (WORDS, POSITIONS) if name in checkpoint.tensors
    }
    config = config.replace(embeddings=config.embeddings.replace(embedding_scale=1.0))
    if config.tied_embedding_weight:
        config = config.replace(head=config.head.replace(logits_scale_factor=config.head.logits_scale_factor / scale))
    return absorb(checkpoint, f"an embedding scale ({scale:g})", config, changed)


def drop_unused_blocks(checkpoint: Checkpoint) -> Checkpoint:
    config = checkpoint.config
    used = {use.name for use in config.uses()} or {config.block_pattern[0]}
    if used == config.blocks.keys():
        return checkpoint
    unused = ", ".join(f"`{name}`" for name in config.blocks if name not in used)
    checkpoint.ledger.note(f"Left out the config of blocks that no layer uses: {unused}.")
    blocks = {name: block for name, block in config.blocks.items() if name in used}
    traced = checkpoint.trace.copy().child("blocks")
    for name in config.blocks.keys() - used:
        traced.child(name).drop(traced.child(name), "No layer uses this block.")
    pattern = config.block_pattern[: config.num_blocks or 1]
    return checkpoint.replace(config=config.replace(blocks=blocks, block_pattern=pattern))


def fold_residual_scales(checkpoint: Checkpoint) -> Checkpoint:
    """Move each block's `residual_scale` into the last tensors of its mixer and its MLP."""
    config = checkpoint.config
    changed: Weights = {}
    for use in config.uses():
        scale = use.config.residual_scale
        for name, shift in _last_tensors(use.config, scale) if scale != 1 else ():
            if (key := f"{use.owner}.{name}") in checkpoint.tensors:
                changed[key] = checkpoint.tensors[key].affine(scale, shift)
    if not changed:
        return checkpoint
    blocks = {name: block.replace(residual_scale=1.0) for name, block in config.blocks.items()}
    return absorb(checkpoint, "a residual scale", config.replace(blocks=blocks), changed)


def _last_tensors(block: BlockConfig, scale: float) -> Iterator[tuple[str, float]]:
    """The tensors in which the outputs of a block's parts are linear, and the shift that scaling each one needs."""
    modules: list[str] = []
    norms = {name: norm for name, norm in block.norms.items() if name.startswith("post") and norm != NO_NORM}
    if block.mixer and "post_mixer_norm" not in norms:
        names = ("dense", "out_proj", "o_proj")
        modules += [f"mixer.{prefix}{name}" for prefix in block.mixer.leaves() for name in names]
    if block.mlp and "post_mlp_norm" not in norms:
        if block.mlp.post_norm:
            norms["mlp.post_norm"] = block.mlp.post_norm
        for prefix, leaf in {} if block.mlp.post_norm else block.mlp.leaves().items():
            if leaf.post_norm:
                norms[f"mlp.{prefix}post_norm"] = leaf.post_norm
            else:
                last = "latent_out" if getattr(leaf, "latent_size", None) else "layer_2"
                modules.append(f"mlp.{prefix}{last}")
    yield from ((f"{module}.{leaf}", 0) for module in modules for leaf in ("weight", "bias"))
    for name, norm in norms.items():
        if not isinstance(norm, WeightedNormConfig):
            raise UnfitError([f"a block has a residual_scale after its {name}, which has no weights to absorb it"])
        yield f"{name}.weight", scale - 1 if norm.zero_centered else 0
        yield f"{name}.bias", 0
