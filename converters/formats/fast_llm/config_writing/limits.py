"""This module lists what each version's code cannot run, or runs differently, though its config accepts it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from blockport.converters.core.settings import architecture
from blockport.model.config import (
    AttentionConfig,
    DiscreteMamba2Config,
    GatedDeltaNetConfig,
    HybridMoEConfig,
    MambaConfig,
    ModelConfig,
    MoEConfig,
    StochasticMixerConfig,
)
from blockport.model.config.mixer import MixerConfig
from blockport.model.config.mlp import MLPBaseConfig
from blockport.model.config.normalization import GatedRMSNormConfig
from blockport.model.config.rotary import NoRotaryConfig, ProportionalRotaryConfig
from blockport.model.config.section import known
from blockport.model.config.ssm import SSMConfig


@dataclass(frozen=True)
class Limit:
    text: str
    crashes: bool = False
    """The config is valid and means the right thing, but that version's code fails on it."""


def mixers(config: ModelConfig) -> Iterator[tuple[str, MixerConfig]]:
    for name, block in config.blocks.items():
        yield from ((name, leaf) for leaf in (block.mixer.leaves().values() if block.mixer else ()))


def mlps(config: ModelConfig) -> Iterator[tuple[str, MLPBaseConfig]]:
    for name, block in config.blocks.items():
        if isinstance(block.mlp, HybridMoEConfig):
            yield name, block.mlp
        yield from ((name, leaf) for leaf in (block.mlp.leaves().values() if block.mlp else ()))


def _differing(values: Mapping[str, object]) -> str | None:
    """Name two blocks that differ, if any do."""
    names = list(values)
    other = next((name for name in names if values[name] != values[names[0]]), None)
    return other and f"blocks `{names[0]}` and `{other}`"


def _everywhere(config: ModelConfig) -> Iterator[Limit]:
    for name, mlp in mlps(config):
        if isinstance(mlp, MoEConfig) and mlp.experts == 1:
            yield Limit(f"block `{name}` has a mixture of one expert, and Fast-LLM needs two")
    for name, block in config.blocks.items():
        if any(isinstance(norm, GatedRMSNormConfig) for norm in block.norms.values()):
            yield Limit(f"block `{name}` has a gated norm outside a mixer")


def _extra_heads_repeat_last_block(config: ModelConfig, version: str) -> Iterator[Limit]:
    for name in dict.fromkeys(config.prediction_blocks):
        last = config.layout[-1]
        if architecture(config.blocks[name]) != architecture(config.blocks[last]):
            yield Limit(
                f"an extra prediction head uses block `{name}`, but {version} gives those heads a copy of the last "
                f"decoder block, `{last}`"
            )


def _before_0_4(config: ModelConfig, version: str) -> Iterator[Limit]:
    for name, mlp in mlps(config):
        if isinstance(mlp, MoEConfig) and mlp.shared_experts and mlp.routing == "aux_loss":
            yield Limit(f"block `{name}` has shared experts, on which {version} crashes", crashes=True)
    for name, mixer in mixers(config):
        if not isinstance(mixer, SSMConfig):
            continue
        activation = mixer.convolution_layer.activation
        if isinstance(mixer, MambaConfig) and activation != "silu":
            yield Limit(
                f"block `{name}` has convolution activation `{activation}`, and {version} always uses silu there"
            )
        elif activation not in ("silu", "identity"):
            yield Limit(f"block `{name}` has convolution activation `{activation}`, on which {version} crashes", True)
        if isinstance(mixer, MambaConfig) and mixer.inner % mixer.state_size:
            yield Limit(f"block `{name}` has a d_inner that is no multiple of state_size, which {version} needs", True)


def _stochastic_parts_share_tables(config: ModelConfig, flash: bool) -> Iterator[Limit]:
    for name, block in config.blocks.items():
        if not isinstance(block.mixer, StochasticMixerConfig):
            continue
        parts = {part: each for part, each in sorted(block.mixer.mixers.items()) if isinstance(each, AttentionConfig)}
        shared: dict[str, dict[str, object]] = {
            "rotary table": {
                part: (mixer.rotary, mixer.head_size)
                for part, mixer in parts.items()
                if not isinstance(mixer.rotary, NoRotaryConfig)
            },
            "window, unless it runs in 16 bits": {} if flash else {part: parts[part].window_size for part in parts},
        }
        main = block.mixer.main_mixer_name
        for what, values in shared.items():
            if main in values and values[main] != values[last := list(values)[-1]]:
                yield Limit(
                    f"in block `{name}` Fast-LLM 0.4 would give the main mixer `{main}` what belongs to `{last}`, "
                    f"whose name sorts last: its {what}",
                    crashes=True,
                )


def of_0_4(config: ModelConfig, flash: bool) -> Iterator[Limit]:
    yield from _everywhere(config)
    yield from _stochastic_parts_share_tables(config, flash)
    yield from _extra_heads_repeat_last_block(config, "Fast-LLM 0.4")
    if vision := config.vision_encoder:
        for name in (name for name, block in vision.blocks.items() if not (block.mixer and block.mlp)):
            yield Limit(f"in the vision encoder, block `{name}` lacks a mixer or an MLP, and Fast-LLM needs both")
        as_decoder = config.replace(blocks=vision.blocks, prediction_blocks=[], vision_encoder=None)
        yield from (Limit(f"in the vision encoder, {each.text}", each.crashes) for each in of_0_4(as_decoder, flash))
    for name, mixer in mixers(config):
        if isinstance(mixer, GatedDeltaNetConfig) and mixer.key_heads == 1 < mixer.value_heads:
            yield Limit(f"block `{name}` has one key head for several value heads, which Fast-LLM cannot build", True)
        if isinstance(mixer, AttentionConfig) and isinstance(mixer.rotary, ProportionalRotaryConfig):
            rotated = round(known(mixer.head_size) * mixer.rotary.partial_rotary_factor)
            if not rotated or rotated % 2:
                yield Limit(f"block `{name}` rotates {rotated} channels, and Fast-LLM needs a positive even number")
    for name, mlp in mlps(config):
        if isinstance(mlp, HybridMoEConfig):
            alike = (mlp.dense.gated, mlp.dense.activation) == (mlp.routed.gated, mlp.routed.activation)
            if mlp.routed.shared_experts or not alike:
                yield Limit(
                    f"block `{name}` has a hybrid_moe with shared experts, or whose halves are activated unlike"
                )


def of_0_3(config: ModelConfig) -> Iterator[Limit]:
    yield from _everywhere(config)
    yield from _extra_heads_repeat_last_block(config, "Fast-LLM 0.3.0")
    yield from _before_0_4(config, "Fast-LLM 0.3.0")
    attention = {name: mixer for name, mixer in mixers(config) if isinstance(mixer, AttentionConfig)}
    if pair := _differing({name: mixer.window_size for name, mixer in attention.items()}):
        yield Limit(f"{pair} differ in window_size, and Fast-LLM 0.3.0 in float32 gives all blocks the same window")
    rotated = {name: mixer for name, mixer in attention.items() if not isinstance(mixer.rotary, NoRotaryConfig)}
    if pair := _differing({name: (mixer.rotary, mixer.head_size) for name, mixer in rotated.items()}):
        yield Limit(f"{pair} differ in rotary or head_size, and Fast-LLM 0.3.0 has one rotary table for all blocks")


def first_windowed_block(config: ModelConfig) -> int | None:
    """Find the `max_window_layers` that gives these windows. It is 0 if not needed, and None if no value does."""
    windows = [(use.index + 1, use.config.mixer) for use in config.uses()]
    sizes = {number: mixer.window_size for number, mixer in windows if isinstance(mixer, AttentionConfig)}
    if len(set(sizes.values())) <= 1:
        return 0
    first = min(number for number, size in sizes.items() if size)
    return first if all(size == sizes[first] for number, size in sizes.items() if number >= first) else None


def of_split(config: ModelConfig, flash: bool) -> Iterator[Limit]:
    yield from _everywhere(config)
    yield from _before_0_4(config, "Fast-LLM 0.2")
    blocks = {name: architecture(block) for name, block in config.blocks.items()}
    attention: dict[str, object] = {}
    ssms: dict[str, object] = {}
    for name, block in blocks.items():
        if isinstance(block.mixer, AttentionConfig):
            attention[name] = block.mixer.replace(window_size=None)
        else:
            ssms[name] = block.mixer
        if isinstance(block.mixer, DiscreteMamba2Config):
            yield Limit(f"block `{name}` is a discrete_mamba_2, on which the last Fast-LLM 0.2 crashes", crashes=True)
        if isinstance(block.mixer, MambaConfig) and block.mixer.output_layer.bias.enabled:
            yield Limit(f"block `{name}` is a Mamba 1 with an output bias, which Fast-LLM 0.2 lacks")
    feed_forward = {name: block.mlp for name, block in blocks.items()}
    norms = {name: block.normalization for name, block in blocks.items()}
    for part, values in (("attention", attention), ("SSM", ssms), ("MLP", feed_forward), ("norm", norms)):
        if pair := _differing(values):
            yield Limit(f"{pair} differ in their {part}, and Fast-LLM 0.2 has one {part} config for all blocks")
    if architecture(config.head.normalization) not in norms.values():
        yield Limit("the final norm differs from the blocks' norms, and Fast-LLM 0.2 has one config for both")

    first = first_windowed_block(config)
    if first is None or (first and not flash):
        yield Limit(
            "the windows differ by block, which Fast-LLM 0.2 can do only by leaving them off the first blocks, and "
            "only for a model that runs in 16 bits"
        )
    if len({name in ssms for name in config.prediction_blocks}) > 1:
        yield Limit("the extra prediction heads use different mixers, and Fast-LLM 0.2 has one default_mtp_type")
    if ssms and not ssms.keys() & set(config.layout):
        yield Limit("only the extra prediction heads are SSMs, and Fast-LLM 0.2 takes their kind from the decoder")
