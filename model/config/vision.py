"""A vision encoder cuts images into patches, runs a stack of blocks on them, and adapts the result for the decoder."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import Field

from blockport.model.config.base import Config, Positive, Size, TrainingOnly, reject
from blockport.model.config.initialization import NormalInitialization
from blockport.model.config.linear import AffineLinearConfig
from blockport.model.config.mlp import MLPConfig
from blockport.model.config.normalization import LayerNormConfig, NoNormalizationConfig, Normalization
from blockport.model.config.parameter import LayerConfig, Tensors
from blockport.model.config.section import Defaults, SectionConfig
from blockport.model.config.stack import (
    BlockNames,
    BlockUse,
    Depth,
    NamedBlocks,
    check_names,
    check_size,
    lay_out,
    list_uses,
)

if TYPE_CHECKING:
    from blockport.model.layers.vision import VisionEncoder

ENCODER = "vision_encoder"
"""This is the encoder's key in a config, and the start of its tensors' names."""
CHANNELS = 3
PLACEHOLDER = -100
"""Fast-LLM's datasets put this id where an image's features go."""
_PER_CHANNEL = Field(min_length=CHANNELS, max_length=CHANNELS)


class ImageNormalizationConfig(Config):
    """The model expects each channel as (pixel / scale - mean) / std, and does not compute that itself.

    The defaults are CLIP's.
    """

    scale: Positive = 255.0
    mean: Annotated[list[float], _PER_CHANNEL] = Field(default_factory=lambda: [0.48145466, 0.4578275, 0.40821073])
    std: Annotated[list[Positive], _PER_CHANNEL] = Field(default_factory=lambda: [0.26862954, 0.26130258, 0.27577711])


class PatchEmbeddingsConfig(LayerConfig):
    patch_height: Size = 16
    patch_width: Size = 16
    patch_embeddings: AffineLinearConfig = AffineLinearConfig()
    """This layer reads a patch's values by channel, then row, then column. By default it has no bias."""
    normalization: Normalization = LayerNormConfig()
    full_precision_residual: TrainingOnly[bool] = False
    """Keep the encoder's residual stream in float32 when the weights are narrower."""

    @property
    def patch_size(self) -> int:
        return CHANNELS * self.patch_height * self.patch_width

    def resolve(self) -> Self:
        layer = self.patch_embeddings.resolve(NormalInitialization(), add_bias=False, bias=NormalInitialization())
        return self.replace(patch_embeddings=layer, normalization=self.normalization.resolve())

    def tensors(self, hidden_size: int) -> Tensors:
        layer = self.patch_embeddings.tensors(self.patch_size, hidden_size)
        return self.gather({"patch_embeddings": layer, "normalization": self.normalization.tensors(hidden_size)})


class PatchMergerConfig(LayerConfig):
    """A merger normalises each patch, and then projects each square of neighbours to one vector, as in Mistral 3."""

    size: Size = 2
    """A square has this many patches on each side. Patches that complete no square are left out."""
    normalization: Normalization = NoNormalizationConfig()
    merging_layer: AffineLinearConfig = AffineLinearConfig()
    """This layer reads a square's values by channel, then row, then column. By default it has no bias."""

    def resolve(self, defaults: Defaults) -> Self:
        layer = self.merging_layer.resolve(defaults.normal(), add_bias=False)
        return self.replace(normalization=self.normalization.resolve(), merging_layer=layer)

    def tensors(self, hidden_size: int) -> Tensors:
        layer = self.merging_layer.tensors(hidden_size * self.size**2, hidden_size)
        return self.gather({"normalization": self.normalization.tensors(hidden_size), "merging_layer": layer})


class VisionEncoderConfig(SectionConfig):
    """Each image passes through the encoder by itself, and gives one vector for each patch or merged square."""

    hidden_size: Size
    embeddings: PatchEmbeddingsConfig = PatchEmbeddingsConfig()
    blocks: NamedBlocks
    block_pattern: BlockNames = Field(default_factory=list)
    """The pattern repeats, and is cut to `num_blocks`. It may be left out if there is only one block."""
    num_blocks: Depth | None = None
    """It defaults to the length of the pattern."""
    merger: PatchMergerConfig | None = None
    adapter: MLPConfig = MLPConfig()
    """This MLP ends at the decoder's width."""
    image_token_index: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    """The input has this token once for each vector of an image. Without one, the id -100 marks those places."""
    normalization: ImageNormalizationConfig = ImageNormalizationConfig()

    def check(self) -> None:
        check_names(self.blocks, self.block_pattern)
        check_size(self.blocks, self.layout)
        if name := next((name for name, block in self.blocks.items() if block.input_block), None):
            raise reject("blocks", f"`{name}` has an input_block, which only a decoder's block can have; remove it")

    def resolve(self, parent: Defaults) -> Self:
        config, defaults = self.inherit(replace(parent, hidden_size=self.hidden_size))
        return config.replace(
            embeddings=self.embeddings.resolve(),
            blocks={name: block.resolve(defaults) for name, block in self.blocks.items()},
            block_pattern=self.block_pattern or list(self.blocks),
            num_blocks=len(self.layout),
            merger=self.merger and self.merger.resolve(defaults),
            adapter=self.adapter.resolve(defaults),
        )

    @property
    def image_token(self) -> int:
        return PLACEHOLDER if self.image_token_index is None else self.image_token_index

    @property
    def layout(self) -> list[str]:
        return lay_out(self.blocks, self.block_pattern, self.num_blocks)

    def uses(self, prefix: str = f"{ENCODER}.") -> list[BlockUse]:
        """List the encoder's blocks, by default with their paths in the whole model."""
        return list_uses(self.blocks, [(f"{prefix}encoder.{index}", name) for index, name in enumerate(self.layout)])

    def count_tokens(self, height: int, width: int) -> int:
        """Count the image tokens that stand for an image of this size."""
        merged = self.merger.size if self.merger else 1
        return (height // self.embeddings.patch_height // merged) * (width // self.embeddings.patch_width // merged)

    def tensors(self, output_size: int) -> Tensors:
        hidden = self.hidden_size
        blocks = {name: block.tensors(hidden) for name, block in self.blocks.items()}
        return self.gather(
            {
                "embeddings": self.embeddings.tensors(hidden),
                **{use.owner: blocks[use.name] for use in self.uses("")},
                "merger": self.merger.tensors(hidden) if self.merger else None,
                "adapter": self.adapter.tensors(hidden, output_size),
            }
        )

    def get_layer(self, output_size: int) -> "VisionEncoder":
        from blockport.model.layers.vision import VisionEncoder

        return self.freeze_if_unscaled(VisionEncoder(self.resolve(Defaults(output_size)), output_size))
