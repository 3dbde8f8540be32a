"""These rewrites change which blocks a model has, and which parts each block has.

A filler is a small frozen mixer or MLP whose output is zero. It stands in for a missing part in a format whose blocks
must have both.
"""

from blockport.converters.core.checkpoint import Checkpoint, Dropped
from blockport.converters.rewrites.common import reconfigure, with_config
from blockport.converters.rewrites.sharing import unshare
from blockport.model.config import AttentionConfig, BlockConfig, MLPConfig, ParallelMixerConfig

_FILLER_SIZE = 16
_MAX_FILLER_BYTES = 16 << 20
_NORMS = {"mixer": "norm_1", "mlp": "norm_2"}


def drop_unused_blocks(checkpoint: Checkpoint) -> Checkpoint:
    """Remove the configs of blocks that no layer uses."""
    config = checkpoint.config
    used = {use.name for use in config.uses()} or {config.block_pattern[0]}
    if used == config.blocks.keys():
        return checkpoint
    unused = ", ".join(f"`{name}`" for name in config.blocks if name not in used)
    checkpoint.log.note(f"Left out the config of blocks that no layer uses: {unused}.")
    blocks = {name: block for name, block in config.blocks.items() if name in used}
    traced = checkpoint.trace.copy().child("blocks")
    for name in config.blocks.keys() - used:
        traced.child(name).drop(traced.child(name), "No layer uses this block.")
    pattern = config.block_pattern[: config.num_blocks or 1]
    config = config.replace(blocks=blocks, block_pattern=pattern)
    return with_config(checkpoint, config, "The blocks that no layer uses were left out.")


def add_fillers(checkpoint: Checkpoint, target: str) -> Checkpoint:
    """Give a filler to each block that lacks a mixer or an MLP. `drop_fillers` is the inverse."""
    config = checkpoint.config
    mixers = [block.mixer for block in config.blocks.values() if isinstance(block.mixer, AttentionConfig)]
    window = mixers[0].window_size if mixers else None  # Some targets have one window for all blocks.
    frozen = {"lr_scale": 0.0, "add_linear_biases": False}
    mixer = AttentionConfig.parse({"heads": 1, "head_size": _FILLER_SIZE, "window_size": window, **frozen})
    mlp = MLPConfig.parse({"intermediate_size": _FILLER_SIZE, **frozen})

    def complete(name: str, block: BlockConfig) -> BlockConfig:
        if block.mixer and block.mlp:
            return block
        part = "MLP" if block.mixer else "mixer"
        checkpoint.log.note(
            f"Block `{name}` has no {part}, which every {target} block needs, so it got a tiny frozen one of zeros."
        )
        post_norm = "post_mlp_normalization" if block.mixer else "post_mixer_normalization"
        return block.fill(mixer=mixer, mlp=mlp).replace(**{post_norm: None})

    blocks = {name: complete(name, block) for name, block in config.blocks.items()}
    if blocks == config.blocks:
        return checkpoint
    return reconfigure(checkpoint, config.replace(blocks=blocks), f"Every {target} block needs a mixer and an MLP.")


def drop_fillers(checkpoint: Checkpoint) -> Checkpoint:
    """Remove the fillers, which are recognised by their values. `add_fillers` is the inverse."""
    config = checkpoint.config
    blocks, dropped = dict(config.blocks), list(checkpoint.dropped)
    for name, block in config.blocks.items():
        paths = [use.path for use in config.uses() if use.name == name]
        if not (part := next((part for part in _NORMS if _is_filler(checkpoint, block, paths, part)), None)):
            continue
        blocks[name] = block.replace(**{part: None})
        prefixes = tuple(f"{path}.{module}." for path in paths for module in (part, _NORMS[part]))
        reason = f"It belongs to a frozen {part} whose output is always zero."
        dropped += [Dropped(key, reason, each) for key, each in checkpoint.tensors.items() if key.startswith(prefixes)]
        checkpoint.trace.copy().child("blocks").child(name).drop(part, reason)
        checkpoint.log.note(f"The frozen {part} of block `{name}` adds zero, so it was left out.")
    if len(dropped) == len(checkpoint.dropped):
        return checkpoint
    checkpoint = checkpoint.replace(dropped=tuple(dropped))
    return reconfigure(checkpoint, config.replace(blocks=blocks), "A frozen part that adds zero was left out.")


def _is_filler(checkpoint: Checkpoint, block: BlockConfig, paths: list[str], part: str) -> bool:
    section = getattr(block, part)
    if not (block.mixer and block.mlp and isinstance(section, AttentionConfig | MLPConfig)) or section.lr_scale:
        return False
    if block.input_block or getattr(section, "post_norm", None) or getattr(block, f"post_{part}_normalization"):
        return False
    modules = section.output_modules if isinstance(section, AttentionConfig) else (section.output_module,)
    last = tuple(f"{path}.{part}.{module}." for path in paths for module in modules)
    tensors = [tensor for name, tensor in checkpoint.tensors.items() if name.startswith(last)]
    if not tensors or any(tensor.nbytes > _MAX_FILLER_BYTES for tensor in tensors):
        return False
    from blockport.converters.tensors.evaluate import Evaluator  # It imports NumPy, which is slow.

    with Evaluator() as evaluator:
        return not any(evaluator.bits(tensor).any() for tensor in tensors)


def name_parallel_mixers_by_type(checkpoint: Checkpoint) -> Checkpoint:
    """Name each of a block's parallel mixers for its type, if no two have the same, as the families expect."""
    config, trace = checkpoint.config, checkpoint.trace
    blocks = dict(config.blocks)
    renamed: dict[str, str] = {}
    for name, block in config.blocks.items():
        if not isinstance(mixer := block.mixer, ParallelMixerConfig):
            continue
        kinds = {old: str(getattr(each, "type", old)) for old, each in mixer.mixers.items()}
        if len(set(kinds.values())) < len(kinds) or all(old == new for old, new in kinds.items()):
            continue
        mixers = {kinds[old]: mixer.mixers[old] for old in sorted(kinds, key=kinds.__getitem__)}
        blocks[name], trace = block.replace(mixer=mixer.replace(mixers=mixers)), trace.copy()
        traced = trace.child("blocks").child(name).child("mixer")
        traced.tree["mixers"] = {kinds[old]: node for old, node in traced.child("mixers").tree.items()}
        for prefix in {f"{use.owner}.mixer.mixers" for use in config.uses() if use.name == name}:
            for old, new in kinds.items():
                keys = mixer.mixers[old].tensors(config.hidden_size)
                renamed |= {f"{prefix}.{old}.{key}": f"{prefix}.{new}.{key}" for key in keys}
    if not renamed:
        return checkpoint
    tensors, *moments = (
        {renamed.get(name, name): tensor for name, tensor in each.items()}
        for each in (checkpoint.tensors, *checkpoint.moments.values())
    )
    twins = dict(zip(checkpoint.moments, moments, strict=True))
    return checkpoint.replace(config=config.replace(blocks=blocks), tensors=tensors, moments=twins, trace=trace)


def split_blocks(checkpoint: Checkpoint) -> Checkpoint:
    """Make two blocks of each that has both a mixer and an MLP."""
    config = checkpoint.config
    whole = [name for name, block in config.blocks.items() if block.mixer and block.mlp]
    indivisible = any(block.output_scale.enabled or block.input_block for block in config.blocks.values())
    if not whole or config.prediction_blocks or indivisible:
        return checkpoint
    checkpoint = unshare(checkpoint)
    config = checkpoint.config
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
    checkpoint.log.note("Each layer of the target has one part, so blocks with a mixer and an MLP became two.")
    config = config.replace(blocks=blocks, block_pattern=pattern, num_blocks=len(pattern))
    reason = "Each block with a mixer and an MLP became two."
    return with_config(checkpoint.replace(tensors=tensors, trace=trace), config, reason)
