"""This table maps Fast-LLM's tensors to the native ones, in the order in which its code declares them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from blockport.converters.core.table import Piece, Table
from blockport.model.config import (
    AttentionConfig,
    BlockConfig,
    DiscreteMamba2Config,
    GatedDeltaNetConfig,
    HybridMoEConfig,
    KimiDeltaAttentionConfig,
    Mamba2Config,
    MambaConfig,
    ModelConfig,
    MoEConfig,
)
from blockport.model.config.initialization import Shape
from blockport.model.config.mixer import MixerConfig
from blockport.model.config.mlp import FeedForwardConfig, MLPBaseConfig
from blockport.model.config.vision import ENCODER, VisionEncoderConfig


@dataclass(frozen=True)
class Spelling:
    """A spelling says how one version of Fast-LLM names and packs its tensors. The defaults are those of 0.4."""

    numbered: bool = False
    """Everything is under `layers.N`."""
    attention: str = "mixer"
    loose_ssm: bool = False
    """The SSMs hold `conv1d_weight`, `dt_proj_bias` and so on themselves, not in layers."""
    loose_in_proj: bool = False
    """Mamba 1 holds `in_proj_weight` itself."""
    fused_dt: bool = False
    """The grouped mixer's dt rows end its `in_proj`."""
    heads_own_blocks: bool = False
    """The head holds the last block of the decoder, and the blocks of the extra prediction heads."""
    mixer_order: tuple[str, ...] = ()
    """The parts of a stochastic mixer are declared in this order, if it is not the alphabetical one."""

    @classmethod
    def of(cls, names: Collection[str], legacy: bool, heads_own_blocks: bool) -> "Spelling":
        def has(part: str) -> bool:
            return any(part in name for name in names)

        return cls(
            numbered=any(name.startswith("layers.") for name in names),
            attention="self_attn" if has(".self_attn.") or (legacy and not has(".mixer.query.")) else "mixer",
            loose_ssm=legacy and not has(".convolution."),
            loose_in_proj=has(".in_proj_weight"),
            fused_dt=legacy and has(".conv1d_") and not has(".dt_in_proj."),
            heads_own_blocks=heads_own_blocks,
        )


@dataclass(frozen=True, slots=True)
class Split:
    """Tensor parallelism cuts each section of this axis into one piece for each rank."""

    axis: int
    sections: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Parameter:
    stored: str
    native: str
    """The config of this native tensor decides the parameter's weight decay and learning rate."""
    layer: int
    """Fast-LLM counts the embeddings, the blocks, the head, and then a block and a head for each extra prediction.

    The layers of a vision encoder come before the embeddings, so here they have negative numbers.
    """
    owner: str
    """This is the type of the mixer that holds it, or `mlp`, `block`, `patches`, `embeddings` or `head`."""
    shape: Shape
    split: Split | None

    @property
    def is_norm(self) -> bool:
        return "norm" in self.stored.split(".")[-2]


SplitRule = Literal["rows", "columns"] | Sequence[int] | None
"""Tensor parallelism splits the rows of each piece, the columns, the runs of rows with these sizes, or nothing."""


def count_layers(vision: VisionEncoderConfig | None) -> int:
    """Count an encoder's layers as Fast-LLM does: the patch embeddings, the blocks and the adapter."""
    return len(vision.layout) + 2 if vision else 0


class FastLLMTable(Table):
    def __init__(self, config: ModelConfig, spelling: Spelling) -> None:
        super().__init__(config)
        self.parameters: list[Parameter] = []
        self.spelling = spelling
        if config.vision_encoder:
            self._encoder(config.vision_encoder)
        self._enter("layers.0" if spelling.numbered else "embeddings", "embeddings", 0, "embeddings")
        self._tensor("word_embeddings_weight", split="rows")
        self._tensor("position_embeddings_weight")

        uses, depth = config.uses(), len(config.layout)
        for index, use in enumerate(uses[:depth]):
            own = spelling.heads_own_blocks and index == depth - 1
            self._block("head.blocks.0" if own else f"decoder.{index}", use.path, index + 1, use.config)
        for index, path in enumerate(config.head_paths()):
            layer = depth + 1 + 2 * index
            holder, number = ("head", index) if spelling.heads_own_blocks else ("multi_token_prediction", index - 1)
            if index:
                use = uses[depth + index - 1]
                self._block(f"{holder}.blocks.{number}", use.path, layer - 1, use.config)
            name = f"{holder}.heads.{number}" if number >= 0 else "head"
            self._enter(f"layers.{layer}" if spelling.numbered else name, path, layer, "head")
            self._tensor("output_weights", split="rows")
            self._layer("final_norm")

    def _encoder(self, vision: VisionEncoderConfig) -> None:
        first = -count_layers(vision)
        self._enter(f"{ENCODER}.embeddings", f"{ENCODER}.embeddings", first, "patches")
        self._layer("patch_embeddings")
        self._layer("normalization")
        for use in vision.uses():
            self._block(use.path, use.path, first + 1 + use.index, use.config)
        self._mlp(f"{ENCODER}.adapter", f"{ENCODER}.adapter", -1, vision.adapter)

    def _enter(self, stored: str, native: str, layer: int, owner: str) -> None:
        self._stored, self._native, self._index, self._owner = f"{stored}.", f"{native}.", layer, owner

    def _tensor(self, stored: str, *parts: str | Piece, split: SplitRule = None, lead: str | None = None) -> None:
        name = self._stored + stored
        if not self.add(name, *(self._native + part if isinstance(part, str) else part for part in parts or [stored])):
            return
        link = self.links[name]
        rule: Split | None
        if split == "columns":
            rule = Split(1, link.shape[1:])
        elif split == "rows":
            rule = Split(0, tuple(piece.stored_shape[0] for piece in link.pieces))
        else:
            rule = None if split is None else Split(0, tuple(split))
        governing = self._native + lead if lead else link.pieces[0].name
        self.parameters.append(Parameter(name, governing, self._index, self._owner, link.shape, rule))

    def _layer(self, stored: str, *parts: str, split: SplitRule = None, lead: str | None = None) -> None:
        for leaf in ("weight", "bias"):
            rule = None if (leaf, split) == ("bias", "columns") else split
            natives = (f"{part}.{leaf}" for part in parts or [stored])
            self._tensor(f"{stored}.{leaf}", *natives, split=rule, lead=lead and f"{lead}.{leaf}")

    def _block(self, stored: str, native: str, layer: int, block: BlockConfig) -> None:
        stored = f"layers.{layer}" if self.spelling.numbered else stored
        self._enter(stored, native, layer, "block")
        self._tensor("output_scale")
        for norm in block.norms:
            self._layer(norm)
        places = {f"mixers.{name}.": place for place, name in enumerate(self.spelling.mixer_order)}
        leaves = block.mixer.leaves() if block.mixer else {}
        for prefix, mixer in sorted(leaves.items(), key=lambda item: places.get(item[0], 0)):
            module = self.spelling.attention if isinstance(mixer, AttentionConfig) and not prefix else "mixer"
            owner = getattr(mixer, "type", "")
            self._enter(f"{stored}.{module}.{prefix}"[:-1], f"{native}.mixer.{prefix}"[:-1], layer, owner)
            self._mixer(mixer)
        if block.mlp:
            self._mlp(f"{stored}.mlp", f"{native}.mlp", layer, block.mlp)

    def _mixer(self, mixer: MixerConfig) -> None:
        match mixer:
            case AttentionConfig():
                self._layer("query", split="rows")
                parts = ["key"] if mixer.shared_key_value else ["key", "value"]
                self._layer("key_value", *parts, split=None if mixer.head_groups == 1 else "rows")
                for norm in ("query_norm", "key_norm", "value_norm"):
                    self._layer(norm)
                self._layer("dense", split="columns")
            case MambaConfig():
                self._mamba()
            case Mamba2Config():
                self._grouped_mamba()
            case DiscreteMamba2Config():
                self._discrete_mamba(mixer)
            case GatedDeltaNetConfig():
                keys, values = mixer.keys, mixer.values
                self._tensor("dt_bias", split="rows")
                self._tensor("A_log", split="rows")
                self._layer("in_proj_qkvz", split=[keys, keys, values, values])
                self._layer("in_proj_ba", split=[mixer.value_heads] * 2)
                self._layer("convolution", split=[keys, keys, values])
                self._layer("out_proj", split="columns")
                self._layer("norm")
            case KimiDeltaAttentionConfig():
                self._tensor("dt_bias", split="rows")
                self._tensor("A_log", split="rows")
                for name in ("q_proj", "k_proj", "v_proj", "q_conv", "k_conv", "v_conv"):
                    self._layer(name, split="rows")
                for gate in "fg":
                    self._layer(f"{gate}_a_proj")
                    self._layer(f"{gate}_b_proj", split="rows")
                self._layer("beta_proj", split="rows")
                self._layer("o_proj", split="columns")
                self._layer("norm")

    def _loose_convolution(self, split: SplitRule) -> None:
        for leaf in ("weight", "bias") if self.spelling.loose_ssm else ():
            self._tensor(f"conv1d_{leaf}", f"convolution.{leaf}", split=split)

    def _mamba(self) -> None:
        loose = self.spelling.loose_ssm
        if self.spelling.loose_in_proj:
            self._tensor("in_proj_weight", "in_proj.x.weight", "in_proj.z.weight")
        self._loose_convolution(None)
        for leaf in ("weight", "bias") if loose else ():
            self._tensor(f"dt_proj_{leaf}", f"dt_proj.{leaf}")
        self._tensor("A_log")
        self._tensor("D")
        if not self.spelling.loose_in_proj:
            self._layer("in_proj", "in_proj.x", "in_proj.z", lead="in_proj.z")
        for name in ("x_proj", "out_proj") if loose else ("convolution", "x_proj", "dt_proj", "out_proj"):
            self._layer(name)

    def _grouped_mamba(self) -> None:
        loose = self.spelling.loose_ssm
        self._loose_convolution("rows")
        if loose:
            self._tensor("dt_proj_bias", "dt_proj.bias", split="rows")
        self._tensor("A_log", split="rows")
        self._tensor("D", split="rows")
        if not loose:
            self._layer("convolution", split="rows")
        parts = [f"in_proj.{part}" for part in "zxbc"]
        if self.spelling.fused_dt:
            self._layer("in_proj", *parts, "dt_in_proj")
        else:
            self._layer("in_proj", *parts, split="rows")
            self._layer("dt_in_proj")
        if loose:
            self._tensor("dt_proj.weight", split="rows")
        else:
            self._layer("dt_proj", split="rows")
        self._layer("out_proj", split="columns")

    def _discrete_mamba(self, mixer: DiscreteMamba2Config) -> None:
        convolved = [mixer.input_parts[part] for part in "xbc"]
        if not mixer.x_layer.bias.enabled:
            self._tensor("z_bias", "in_proj.z.bias", split="rows")
        self._loose_convolution(convolved)
        self._tensor("D", split="rows")
        self._layer("in_proj", *(f"in_proj.{part}" for part in "xbcza"), split="rows", lead="in_proj.z")
        if not self.spelling.loose_ssm:
            self._layer("convolution", split=convolved)
        self._layer("out_proj", split="columns")

    def _mlp(self, stored: str, native: str, layer: int, mlp: MLPBaseConfig) -> None:
        if isinstance(mlp, HybridMoEConfig):
            self._mlp(f"{stored}.dense", f"{native}.dense", layer, mlp.dense)
            self._mlp(f"{stored}.routed", f"{native}.routed", layer, mlp.routed)
        self._enter(stored, native, layer, "mlp")
        self._tensor("router_scale")
        self._tensor("router_per_expert_scale")
        self._layer("pre_norm")
        self._layer("post_norm")
        if isinstance(mlp, FeedForwardConfig):
            experts = mlp.experts if isinstance(mlp, MoEConfig) else 1
            runs = [mlp.width] * (experts * mlp.layer_1_size // mlp.width)
            self._tensor("layer_1.weight", self.whole(f"{native}.layer_1.weight"), split=runs)
            self._tensor("layer_1.bias", split=runs)
            # Fast-LLM stores this one matrix as [in, out].
            second = self.whole(f"{native}.layer_2.weight")
            self._tensor("layer_2.weight", *(second.part(at, experts).flipped() for at in range(experts)), split="rows")
            self._tensor("layer_2.bias")
            self._layer("router")
            self._layer("router_normalization")
