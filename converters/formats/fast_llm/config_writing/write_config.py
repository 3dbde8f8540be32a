"""This module translates the native config, one version at a time, to the spelling of a Fast-LLM version."""

from dataclasses import dataclass

from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.core.draft import Draft
from blockport.converters.core.log import IMPLIED
from blockport.converters.core.output import UnfitError
from blockport.converters.core.settings import training_sources, with_default_training
from blockport.converters.formats.fast_llm.config_writing import limits, losses
from blockport.converters.formats.fast_llm.config_writing.adapt import adapt
from blockport.converters.formats.fast_llm.config_writing.conform import Conformer
from blockport.converters.formats.fast_llm.config_writing.to_0_2 import to_0_2
from blockport.converters.formats.fast_llm.metadata import CARRIED_KEY, section
from blockport.converters.formats.fast_llm.versions.dialects import SPLIT, V0_3, V0_4, Dialect
from blockport.converters.formats.fast_llm.versions.sections import EARLY_NAMES, blocks, mixers, walk
from blockport.converters.formats.fast_llm.versions.shared_tables import may_flash
from blockport.model.config import ModelConfig
from blockport.model.config.vision import ENCODER

DIALECTS = {"fast-llm": V0_4, "fast-llm-0.3": V0_3, "fast-llm-0.2-split": SPLIT}


@dataclass(frozen=True)
class Spelled:
    checkpoint: Checkpoint
    """This is the source after the rewrites."""
    base_model: Draft
    cautions: list[str]
    """These say what the target's code does wrong with this config. With weights, each would be a refusal."""


def compute_dtype(checkpoint: Checkpoint) -> str | None:
    dtype = checkpoint.carried.get(CARRIED_KEY, {}).get("compute_dtype")
    return dtype if dtype in ("float32", "bfloat16", "float16", "float64") else None


def write_config(checkpoint: Checkpoint, dialect: Dialect, *, weights: bool = True) -> Spelled:
    """Without `weights` this is a config alone: nothing can be folded, and code that crashes is only a warning."""
    checkpoint.log.unpack("Fast-LLM")
    checkpoint = adapt(checkpoint, dialect, weights=weights)
    config = checkpoint.config
    model, extras = checkpoint.draft(), _extras(checkpoint)
    training = training_sources(config, model) if dialect is SPLIT else set()
    _respell_extras(extras, config, dialect, weights)

    conformer = Conformer(dialect, ("sigmoid",) if dialect is V0_4 else ())
    conformer.visit(config, with_default_training(config), model, extras)
    obstacles, cautions = conformer.obstacles, []
    for limit in () if obstacles else _limits(checkpoint, dialect):
        if limit.crashes and not weights:
            cautions.append(f"The config is valid, but {limit.text}.")
        else:
            obstacles.append(limit.text)
    if obstacles:
        raise UnfitError(obstacles)

    _to_decoder(model, config)
    if dialect is V0_4:
        _finish_0_4(model)
        if config.vision_encoder:
            _finish_encoder(model, config.vision_encoder.block_pattern)
            if not weights:
                _restore_encoder_scale(model.section(ENCODER))
    else:
        _finish_0_3(model)
    if dialect is SPLIT:
        model = to_0_2(model, config, training)
    else:
        _drop_prediction_blocks(model, config)
    return Spelled(checkpoint, model, cautions)


def _extras(checkpoint: Checkpoint) -> Draft:
    return checkpoint.draft(section(checkpoint.carried.get(CARRIED_KEY, {}), "settings", checkpoint.log.name))


def _limits(checkpoint: Checkpoint, dialect: Dialect) -> list[limits.Limit]:
    if dialect is V0_3:
        return list(limits.of_0_3(checkpoint.config))
    flash = compute_dtype(checkpoint) in ("bfloat16", "float16") and all(
        may_flash(part) for path, part in walk(_extras(checkpoint)) if "mixer" in path[-1:] or "mixers" in path[-2:-1]
    )
    return list((limits.of_0_4 if dialect is V0_4 else limits.of_split)(checkpoint.config, flash))


def _respell_extras(extras: Draft, config: ModelConfig, dialect: Dialect, weights: bool) -> None:
    if weights:
        losses.drop_reference_models(extras)
    if dialect is V0_4:
        losses.to_named_losses(extras.section("head"))
    elif extras.get("head.losses") or "head.loss_logits_scale" in extras:
        extras.log.warn(f"Dropped the loss options of the head, which {dialect.name} spells differently.")
        extras.drop("head.loss_logits_scale", f"It scales the training loss alone, which {dialect.name} cannot do.")
    if extras.get("head.cross_entropy_splits") is None:
        extras.drop("head.cross_entropy_splits", "Unset.")
    if len(config.blocks) > 1 and dialect is not SPLIT:
        extras.drop("use_megatron_initialization", "It works only where all blocks are alike.")
    if extras.get("peft.layers") is not None and dialect is not SPLIT:
        extras.log.warn("Dropped peft.layers: from 0.3 on, `apply_peft` on single layers chooses where LoRA goes.")
        extras.drop("peft.layers", "Set apply_peft on single layers instead.")
    for path, part in walk(extras):
        if path[-1:] not in (("mlp",), ("routed",)):
            continue
        if dialect is V0_4 and part.get("dropless") is False:
            part.set("implementation", "looped", "The choice of kernel has a new name.", part.sources("dropless"))
        elif dialect is not V0_4 and part.get("implementation") == "looped":
            part.set("dropless", False, "The choice of kernel has another name.", part.sources("implementation"))


def _to_decoder(model: Draft, config: ModelConfig) -> None:
    _gather_stack(model, config.block_pattern)
    sources = model.sources("prediction_blocks")
    model.set("head.prediction_heads", config.prediction_heads, None, [key for key in sources if "heads" in key])


def _finish_encoder(model: Draft, pattern: list[str]) -> None:
    vision = model.section(ENCODER)
    _gather_stack(vision, pattern)
    _finish_0_4(vision)
    vision.move("decoder", "encoder")
    vision.move("image_token_index", "image_token_index", model)


def _restore_encoder_scale(vision: Draft) -> None:
    """Take the encoder's `lr_scale` back out of its blocks, since a pretrained encoder may have other blocks."""
    stated = vision.log.source
    for key in (key for key in stated if key.endswith(f"{ENCODER}.encoder.lr_scale")):
        vision.set("encoder.lr_scale", stated[key], None, [key])
        for _, block in blocks(Draft(vision.log, {"decoder": vision.section("encoder").tree})):
            if key in (sources := block.sources("lr_scale")):
                block.pop("lr_scale")
                for own in set(sources) - {key}:
                    block.set("lr_scale", stated[own], None, [own])


def _gather_stack(model: Draft, pattern: list[str]) -> None:
    named = model.detach("blocks")
    decoder = model.section("decoder")
    if len(named.tree) == 1 and not model.sources("block_pattern"):
        decoder.set("type", "fixed")
        decoder.put("block", named.child(pattern[0]))
        model.pop("block_pattern")
    else:
        decoder.set("type", "pattern")
        decoder.put("blocks", named)
        model.move("block_pattern", "pattern", decoder)
    model.move("num_blocks", "num_blocks", decoder)


def _drop_prediction_blocks(model: Draft, config: ModelConfig) -> None:
    """The extra heads repeat the last block. One that only they use differs from it at most in training options."""
    reason = "The extra heads repeat the last block."
    model.log.keep(model.sources("prediction_blocks"), IMPLIED, reason)
    model.pop("prediction_blocks")
    for name in [name for name in config.blocks if name not in config.block_pattern]:
        model.log.warn(f"The extra heads take the last block's training options, not those of block `{name}`.")
        named = model.section("decoder.blocks")
        named.child(name).drop(named.child(name), reason)
        del named.tree[name]


def _finish_0_4(model: Draft) -> None:
    if "head.loss_logits_scale" in model:
        model.drop("head.logits_scale_factor", "In 0.4 this key scales the training loss alone.")
        model.move("head.loss_logits_scale", "head.logits_scale_factor")
    for _, block in blocks(model):
        for mixer in mixers(block):
            if mixer.get("type") == "mamba_2":
                mixer.set("type", "mamba", "0.4 calls the grouped Mamba 2 `mamba`.")
            if mixer.get("sampling_weights"):
                mixer.default("sampling_strategy", "weighted")


def _finish_0_3(model: Draft) -> None:
    for _, block in blocks(model):
        mixer = block.section("mixer")
        if mixer.get("type") == "mamba":
            mixer.credit("add_linear_biases", mixer.sources("output_layer.bias.enabled"))
            mixer.log.keep(mixer.sources("convolution_layer.activation"), IMPLIED, "Mamba 1 always uses silu.")
            mixer.pop("convolution_layer.activation")
            mixer.pop("output_layer.bias.enabled")
        if mixer.get("type") == "discrete_mamba_2":
            fused = mixer.get("x_layer.bias.enabled", mixer.get("add_linear_biases"))
            mixer.set("z_layer.bias.enabled", fused, "Without a fused bias, the gate has one of its own: z_bias.")
    model.rename({new: old for old, new in reversed(EARLY_NAMES.items())})
