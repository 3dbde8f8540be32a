from typing import TYPE_CHECKING, Self

from pydantic import Field

from blockport.model.config.base import NonNegative, Positive, Probability, Size, TrainingOnly, omitted_while, reject
from blockport.model.config.normalization import LayerNormConfig, Normalization
from blockport.model.config.parameter import LayerConfig, OptionalParameterConfig, ParameterConfig, Tensors
from blockport.model.config.rotary import Rotary2DConfig
from blockport.model.config.section import Defaults, SectionConfig
from blockport.model.config.stack import MAX_BLOCKS as MAX_BLOCKS
from blockport.model.config.stack import BlockNames, Depth, NamedBlocks, check_names, check_size, lay_out, list_uses
from blockport.model.config.stack import BlockUse as BlockUse
from blockport.model.config.stored import MODEL_TYPE, model_settings
from blockport.model.config.vision import VisionEncoderConfig

if TYPE_CHECKING:
    from blockport.model.language_model import LanguageModel
    from blockport.model.layers.embeddings import Embeddings
    from blockport.model.layers.head import Head


class EmbeddingsConfig(LayerConfig):
    vocab_size: Size
    word_embeddings: ParameterConfig = ParameterConfig()
    position_embeddings: OptionalParameterConfig = OptionalParameterConfig()
    num_position_embeddings: Size = 2048
    """The learned position table, if there is one, has this many rows."""
    embedding_scale: Positive = 1.0
    full_precision_residual: TrainingOnly[bool] = False
    """Keep the residual stream in float32 when the weights are narrower."""
    dropout: TrainingOnly[Probability] = 0.0

    def resolve(self, defaults: Defaults) -> Self:
        return self.replace(
            word_embeddings=self.word_embeddings.resolve(defaults.normal(), weight_decay=True),
            position_embeddings=self.position_embeddings.resolve(defaults.normal(), weight_decay=True),
        )

    def tensors(self, hidden_size: int) -> Tensors:
        words = self.word_embeddings.tensor(self.vocab_size, hidden_size)
        positions = self.position_embeddings.tensor(self.num_position_embeddings, hidden_size)
        return self.gather({"word_embeddings_weight": words, "position_embeddings_weight": positions})

    def get_layer(self, hidden_size: int) -> "Embeddings":
        from blockport.model.layers.embeddings import Embeddings

        return self.freeze_if_unscaled(Embeddings(self.resolve(Defaults(hidden_size)), hidden_size))


class HeadConfig(LayerConfig):
    """Every prediction head has its own final norm. They share the output matrix, which the first one owns."""

    normalization: Normalization = LayerNormConfig()
    output_weight: ParameterConfig = ParameterConfig()
    logits_scale_factor: NonNegative = 1.0
    final_logit_softcap: Positive | None = None
    """With a cap c, the scaled logits become c tanh(logits / c)."""
    prediction_loss_coefficient: TrainingOnly[list[NonNegative] | None] = None
    """These weight each head's loss, and default to 1."""

    def resolve(self, defaults: Defaults) -> Self:
        output_weight = self.output_weight.resolve(defaults.normal(), weight_decay=True)
        return self.replace(normalization=self.normalization.resolve(), output_weight=output_weight)

    def tensors(self, hidden_size: int, vocab_size: int | None) -> Tensors:
        """Without `vocab_size`, the head stores no matrix, and uses that of the embeddings or the first head."""
        matrix = None if vocab_size is None else self.output_weight.tensor(vocab_size, hidden_size)
        return self.gather({"output_weights": matrix, "final_norm": self.normalization.tensors(hidden_size)})

    def get_layer(self, hidden_size: int, vocab_size: int | None) -> "Head":
        from blockport.model.layers.head import Head

        return self.freeze_if_unscaled(Head(self.resolve(Defaults(hidden_size)), hidden_size, vocab_size))


class ModelConfig(SectionConfig):
    """A language model has embeddings, a pattern of named blocks, and one or more heads."""

    hidden_size: Size
    embeddings: EmbeddingsConfig
    blocks: NamedBlocks
    block_pattern: BlockNames = Field(default_factory=list)
    """The pattern repeats, and is cut to `num_blocks`. It may be left out if there is only one block."""
    num_blocks: Depth | None = None
    """It defaults to the length of the pattern."""
    prediction_blocks: BlockNames = Field(default_factory=list)
    """Each extra prediction head names its block here. That block reads the input of the last decoder block."""
    head: HeadConfig = HeadConfig()
    tied_embedding_weight: bool = False
    vision_encoder: VisionEncoderConfig | None = omitted_while(None)
    """It turns images into vectors, which take the place of the image tokens' embeddings."""

    @classmethod
    def parse(cls, data: object, *, partial: bool = False) -> Self:
        """Validate plain data, which may be the whole `config.json` of a native checkpoint."""
        if isinstance(data, dict) and data.get("model_type", MODEL_TYPE) == MODEL_TYPE:
            data = model_settings(data)
        return super().parse(data, partial=partial)

    def check(self) -> None:
        check_names(self.blocks, self.block_pattern, prediction_blocks=self.prediction_blocks)
        if self.prediction_blocks and self.num_blocks == 0:
            raise reject("prediction_blocks", "extra heads need at least one decoder block; raise num_blocks")
        check_size(self.blocks, (*self.layout, *self.prediction_blocks))
        for name, block in self.blocks.items():
            for mixer in block.all_mixers:
                if not getattr(mixer, "causal", True) or isinstance(getattr(mixer, "rotary", None), Rotary2DConfig):
                    problem = f"`{name}` has `causal: false` or `default_2d` rotary, which are for images"
                    raise reject("blocks", f"{problem}; use them only in a block of `vision_encoder`")
        coefficients = self.head.prediction_loss_coefficient
        if coefficients is not None and len(coefficients) != self.prediction_heads:
            raise reject("head", f"prediction_loss_coefficient needs one entry a head; give it {self.prediction_heads}")

    def resolve(self, *, partial: bool = False) -> Self:
        """Return a copy with every default filled in, and check it again now that the derived sizes are known."""
        config, defaults = self.inherit(Defaults(self.hidden_size))
        config = config.replace(
            embeddings=self.embeddings.resolve(defaults),
            blocks={name: block.resolve(defaults) for name, block in self.blocks.items()},
            block_pattern=self.block_pattern or list(self.blocks),
            num_blocks=len(self.layout),
            head=self.head.resolve(defaults),
            vision_encoder=self.vision_encoder and self.vision_encoder.resolve(defaults),
        )
        return self.parse(config.model_dump(), partial=partial)

    @property
    def prediction_heads(self) -> int:
        return 1 + len(self.prediction_blocks)

    @property
    def layout(self) -> list[str]:
        """The layout names the block at each position of the decoder."""
        return lay_out(self.blocks, self.block_pattern, self.num_blocks)

    def uses(self) -> list[BlockUse]:
        places = [(f"decoder.{index}", name) for index, name in enumerate(self.layout)]
        places += [(f"prediction_blocks.{index}", name) for index, name in enumerate(self.prediction_blocks)]
        return list_uses(self.blocks, places)

    def head_paths(self) -> list[str]:
        return ["head", *(f"prediction_heads.{index}" for index in range(len(self.prediction_blocks)))]

    def tensors(self) -> Tensors:
        """List the tensors of a resolved config, by the names that they have in a checkpoint and in the model."""
        hidden = self.hidden_size
        blocks = {name: block.tensors(hidden) for name, block in self.blocks.items()}
        return self.gather(
            {
                "embeddings": self.embeddings.tensors(hidden),
                **{use.stored_name(name): spec for use in self.uses() for name, spec in blocks[use.name].items()},
                "head": self.head.tensors(hidden, None if self.tied_embedding_weight else self.embeddings.vocab_size),
                **{path: self.head.tensors(hidden, None) for path in self.head_paths()[1:]},
                "vision_encoder": self.vision_encoder.tensors(hidden) if self.vision_encoder else None,
            }
        )

    def get_layer(self, backend: str | None = None) -> "LanguageModel":
        """Build the torch model, with freshly initialised weights."""
        from blockport.model.language_model import LanguageModel

        return self.freeze_if_unscaled(LanguageModel(self.resolve(), backend))
