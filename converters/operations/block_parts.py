"""This module lists the mixers and MLPs in a block, with the settings that people compare models by."""

from collections.abc import Iterator

from blockport.converters.core.report import BlockPart
from blockport.model.config import BlockConfig
from blockport.model.config.mixer import MixerConfig, ParallelMixerConfig, StochasticMixerConfig
from blockport.model.config.mlp import HybridMoEConfig, MLPBaseConfig

_SETTINGS = (
    *("main_mixer_name", "heads", "head_groups", "key_heads", "value_heads", "n_qk_heads", "n_v_heads"),
    *("head_size", "head_dim", "key_head_dim", "value_head_dim", "value_head_size", "query_rank", "key_value_rank"),
    *("window_size", "rotary.type", "rotary.theta", "rotary.scale_factor"),
    *("state_size", "d_inner", "d_xb", "dt_rank", "convolution_layer.kernel_size"),
    *("experts", "experts_per_token", "shared_experts", "routing", "intermediate_size", "gated", "activation"),
)


def parts_of(block: BlockConfig) -> list[BlockPart]:
    sections: dict[str, MixerConfig | MLPBaseConfig | None] = {}
    if block.input_block:
        sections = {"input_block.mixer": block.input_block.mixer, "input_block.mlp": block.input_block.mlp}
    sections |= {"mixer": block.mixer, "mlp": block.mlp}
    return [part for path, section in sections.items() if section for part in _parts(path, section)]


def _parts(path: str, section: MixerConfig | MLPBaseConfig) -> Iterator[BlockPart]:
    yield BlockPart(
        path=path,
        kind="mixer" if isinstance(section, MixerConfig) else "mlp",
        type=getattr(section, "type", ""),
        settings={key: value for key in _SETTINGS if isinstance(value := _setting(section, key), int | float | str)},
    )
    if isinstance(section, StochasticMixerConfig | ParallelMixerConfig):
        for name, mixer in section.mixers.items():
            yield from _parts(f"{path}.mixers.{name}", mixer)
    elif isinstance(section, HybridMoEConfig):
        yield from _parts(f"{path}.dense", section.dense)
        yield from _parts(f"{path}.routed", section.routed)


def _setting(section: object, key: str) -> object:
    """Return None for a setting that this type of section does not have."""
    for name in key.split("."):
        section = getattr(section, name, None)
    return section
