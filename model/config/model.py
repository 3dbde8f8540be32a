from dataclasses import dataclass
from itertools import cycle, islice
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import Field

from blockport.model.config.base import NonNegative, Positive, Probability, Size, TrainingOnly, nearest, reject
from blockport.model.config.block import BlockConfig
from blockport.model.config.mlp import MAX_EXPERTS
from blockport.model.config.normalization import LayerNormConfig, Normalization
from blockport.model.config.parameter import LayerConfig, OptionalParameterConfig, ParameterConfig, Tensors
from blockport.model.config.section import Defaults, SectionConfig
from blockport.model.config.stored import MODEL_TYPE, model_settings

if TYPE_CHECKING:
    from blockport.model.language_model import LanguageModel
    from blockport.model.layers.embeddings import Embeddings
    from blockport.model.layers.head import Head

MAX_BLOCKS = 1024
MAX_MIXERS = 4096
"""This limit counts all blocks together, so that a small config cannot describe millions of tensors."""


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


@dataclass(frozen=True, slots=True)
class BlockUse:
    """A use is one place in the model where a named block runs."""

    index: int
    """The count runs from 0 through the decoder, and on through the blocks of the extra heads."""
    name: str
    config: BlockConfig
    path: str
    """The module has this name, such as `decoder.3` or `prediction_blocks.0`."""
    owner: str
    """The tensors are stored under this path, which for a shared block is that of its first use."""
    first: str
    """This is the path of the block's first use, whether or not it is shared."""

    @property
    def borrows_body(self) -> bool:
        """Tell whether the block has its own weights here, but for those that its input block shares with `first`."""
        inner = self.config.input_block
        return inner is not None and inner.share_weights and self.owner != self.first

    def stored_name(self, name: str) -> str:
        """Give the name in a checkpoint of one of the tensors that the block's config lists."""
        borrowed = self.borrows_body and name.startswith("input_block.body.")
        return f"{self.first if borrowed else self.owner}.{name}"


class ModelConfig(SectionConfig):
    """A language model has embeddings, a pattern of named blocks, and one or more heads."""

    hidden_size: Size
    embeddings: EmbeddingsConfig
    blocks: Annotated[dict[str, BlockConfig], Field(min_length=1, max_length=MAX_BLOCKS)]
    block_pattern: Annotated[list[str], Field(max_length=MAX_BLOCKS)] = Field(default_factory=list)
    """The pattern repeats, and is cut to `num_blocks`. It may be left out if there is only one block."""
    num_blocks: Annotated[int, Field(ge=0, le=MAX_BLOCKS)] | None = None
    """It defaults to the length of the pattern."""
    prediction_blocks: Annotated[list[str], Field(max_length=MAX_BLOCKS)] = Field(default_factory=list)
    """Each extra prediction head names its block here. That block reads the input of the last decoder block."""
    head: HeadConfig = HeadConfig()
    tied_embedding_weight: bool = False

    @classmethod
    def parse(cls, data: object, *, partial: bool = False) -> Self:
        """Validate plain data, which may be the whole `config.json` of a native checkpoint."""
        if isinstance(data, dict) and data.get("model_type", MODEL_TYPE) == MODEL_TYPE:
            data = model_settings(data)
        return super().parse(data, partial=partial)

    def check(self) -> None:
        if not self.block_pattern and len(self.blocks) > 1:
            raise reject("block_pattern", "this key is required when there are several blocks; list their order")
        for key in ("block_pattern", "prediction_blocks"):
            if unknown := [name for name in getattr(self, key) if name not in self.blocks]:
                raise reject(key, f"no block is named `{unknown[0]}`; try `{nearest(unknown[0], self.blocks)}`")
        if self.prediction_blocks and self.num_blocks == 0:
            raise reject("prediction_blocks", "extra heads need at least one decoder block; raise num_blocks")
        blocks = [self.blocks[name] for name in (*self.layout, *self.prediction_blocks)]
        if (mixers := sum(len(block.all_mixers) for block in blocks)) > MAX_MIXERS:
            raise reject("num_blocks", f"expected at most {MAX_MIXERS:,} mixers in all, found {mixers:,}; use fewer")
        mlps = (leaf for block in blocks if block.mlp for leaf in block.mlp.leaves().values())
        if (experts := sum(getattr(mlp, "experts", 0) for mlp in mlps)) > MAX_EXPERTS:
            raise reject("num_blocks", f"expected at most {MAX_EXPERTS:,} experts in all, found {experts:,}; use fewer")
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
        )
        return self.parse(config.model_dump(), partial=partial)

    @property
    def prediction_heads(self) -> int:
        return 1 + len(self.prediction_blocks)

    @property
    def layout(self) -> list[str]:
        """The layout names the block at each position of the decoder."""
        pattern = self.block_pattern or list(self.blocks)
        return list(islice(cycle(pattern), len(pattern) if self.num_blocks is None else self.num_blocks))

    def uses(self) -> list[BlockUse]:
        places = [(f"decoder.{index}", name) for index, name in enumerate(self.layout)]
        places += [(f"prediction_blocks.{index}", name) for index, name in enumerate(self.prediction_blocks)]
        first = {name: path for path, name in reversed(places)}
        shared = {name: path for name, path in first.items() if self.blocks[name].share_weights}
        return [
            BlockUse(index, name, self.blocks[name], path, shared.get(name, path), first[name])
            for index, (path, name) in enumerate(places)
        ]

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
            }
        )

    def get_layer(self, backend: str | None = None) -> "LanguageModel":
        """Build the torch model, with freshly initialised weights."""
        from blockport.model.language_model import LanguageModel

        return self.freeze_if_unscaled(LanguageModel(self.resolve(), backend))
