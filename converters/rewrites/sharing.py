"""These rewrites copy the weights that a model uses in several places, for targets that cannot share them."""

from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.rewrites.common import OUTPUT, WORDS, move_into_tensors, with_config


def unshare(checkpoint: Checkpoint) -> Checkpoint:
    """Give every use of a shared block its own copy."""
    config = checkpoint.config
    copies = [use for use in config.uses() if use.owner != use.path]
    if not any(block.share_weights for block in config.blocks.values()):
        return checkpoint
    for name in dict.fromkeys(use.name for use in copies):
        checkpoint.log.warn(
            f"The target cannot share weights, so block `{name}` was unrolled into "
            f"{1 + sum(use.name == name for use in copies)} equal copies. Training would let them drift apart."
        )
    names = [(use, name) for use in copies for name in use.config.tensors(config.hidden_size)]
    tensors = {f"{use.path}.{name}": checkpoint.tensors[f"{use.owner}.{name}"] for use, name in names}
    blocks = {name: block.replace(share_weights=False) for name, block in config.blocks.items()}
    reason = "Each use of the block has a copy of its weights."
    return move_into_tensors(checkpoint, config.replace(blocks=blocks), tensors, reason)


def untie(checkpoint: Checkpoint) -> Checkpoint:
    """Give the head its own copy of the embeddings."""
    if not checkpoint.config.tied_embedding_weight:
        return checkpoint
    checkpoint.log.warn("The target cannot tie its head, so the output matrix is a copy of the embeddings.")
    tensors = {**checkpoint.tensors, OUTPUT: checkpoint.tensors[WORDS]}
    config = checkpoint.config.replace(tied_embedding_weight=False)
    return with_config(checkpoint, config, "The head has a copy of the embeddings.").replace(tensors=tensors)
