"""These are the steps that rewrites share, which keep the tensors and the report in step with a new config."""

from typing import Any

from blockport.converters.core.checkpoint import Checkpoint, Weights
from blockport.converters.core.draft import Draft, Leaf, Tree, leaves
from blockport.converters.core.log import TENSORS
from blockport.converters.core.output import UnfitError
from blockport.converters.core.settings import is_section, is_training_only, setting_at
from blockport.converters.tensors.lazy import LazyTensor
from blockport.model.config import ModelConfig

WORDS = "embeddings.word_embeddings_weight"
POSITIONS = "embeddings.position_embeddings_weight"
OUTPUT = "head.output_weights"


def with_config(checkpoint: Checkpoint, config: ModelConfig, reason: str) -> Checkpoint:
    """Replace the config. The report gives `reason` for each setting of the source that now has another value."""

    def retrace(node: Tree | Leaf, before: Any, after: Any) -> Tree | Leaf:
        if before is after or before is None or after is None:
            return node
        if isinstance(node, dict):
            return {key: retrace(node[key], setting_at(before, [key]), setting_at(after, [key])) for key in node}
        return node if before == after or is_section(after) else Leaf(after, node.sources, reason)

    tree = retrace(checkpoint.trace.tree, checkpoint.config, config)
    assert isinstance(tree, dict)
    return checkpoint.replace(config=config, trace=Draft(checkpoint.log, tree))


def reconfigure(checkpoint: Checkpoint, config: ModelConfig, reason: str) -> Checkpoint:
    """Replace the config with one that lists other tensors. Those that are new are zero, as are their moments."""
    config = config.resolve(partial=True)
    dtype = checkpoint.tensors[WORDS].dtype
    specs = config.tensors()

    def complete(tensors: Weights) -> Weights:
        def zeros(name: str) -> LazyTensor:
            sibling = tensors.get(name.removesuffix("bias") + "weight")
            return LazyTensor.constant(specs[name].shape, sibling.dtype if sibling else dtype)

        return {name: tensors.get(name) or zeros(name) for name in specs}

    moments = {shard: complete(tensors) for shard, tensors in checkpoint.moments.items()}
    return with_config(checkpoint, config, reason).replace(tensors=complete(checkpoint.tensors), moments=moments)


def absorb(checkpoint: Checkpoint, setting: str, config: ModelConfig, changed: Weights) -> Checkpoint:
    """Replace the config with one that lacks a setting, whose work the `changed` tensors now do."""
    if checkpoint.moments:
        raise UnfitError([f"the weights must absorb {setting}, so their Adam moments cannot be kept"])
    checkpoint.log.note(
        f"The target lacks {setting}, so it was folded into {', '.join(list(changed)[:4])}"
        f"{' and others' if len(changed) > 4 else ''}, in float32 where the stored type would round."
    )
    return move_into_tensors(
        checkpoint, config, changed, f"The target lacks {setting}, so it is folded into the weights."
    )


def move_into_tensors(checkpoint: Checkpoint, config: ModelConfig, changed: Weights, reason: str) -> Checkpoint:
    """Replace the config and some tensors, and record that the tensors took over each setting that changed."""
    after = dict(leaves(Draft.of(config.model_dump(), checkpoint.log).tree))
    for path, leaf in leaves(checkpoint.draft().tree):
        if path in after and after[path].value != leaf.value and not is_training_only(config, path):
            checkpoint.log.keep(leaf.sources, TENSORS, reason)
    return reconfigure(checkpoint.replace(tensors={**checkpoint.tensors, **changed}), config, reason)
