from torch import Tensor, nn
from torch.nn import functional as F

from blockport.errors import UsageError
from blockport.model.config.model import EmbeddingsConfig
from blockport.model.context import Context
from blockport.model.kernels.functions import cast, upcast
from blockport.model.layers.vision import ImageFeatures


class Embeddings(nn.Module):
    def __init__(self, config: EmbeddingsConfig, hidden_size: int) -> None:
        super().__init__()
        self.config = config
        self.word_embeddings_weight = config.word_embeddings.get_parameter(config.vocab_size, hidden_size)
        self.position_embeddings_weight = config.position_embeddings.get_parameter(
            config.num_position_embeddings, hidden_size
        )

    def forward(self, inputs: Tensor, context: Context, images: ImageFeatures | None = None) -> Tensor:
        """The inputs are token ids, or the word vectors that a caller has already looked up for them.

        As in Fast-LLM, the features of images get the embedding scale, but no learned position.
        """
        table = self.word_embeddings_weight
        words = inputs if inputs.is_floating_point() else F.embedding(checked_ids(inputs, len(table), context), table)
        config, hidden = self.config, upcast(words)
        if self.position_embeddings_weight is not None:
            self.check_length(int(context.positions.max()) + 1)
            hidden = hidden + F.embedding(context.positions, self.position_embeddings_weight)
        if images is not None:
            hidden = hidden.masked_scatter(images.places[..., None].to(hidden.device), images.vectors.to(hidden))
        hidden = F.dropout(hidden * config.embedding_scale, config.dropout, self.training)
        return hidden if config.full_precision_residual else cast(hidden, words.dtype)

    def check_length(self, length: int) -> None:
        table = self.position_embeddings_weight
        if table is not None and length > len(table):
            raise UsageError(
                f"A sequence of {length} tokens is longer than the model's learned position table, "
                f"which has {len(table)} positions. "
                "Use fewer tokens."
            )


def checked_ids(input_ids: Tensor, vocab_size: int, context: Context) -> Tensor:
    """Return the ids with 0 at padding, which may hold any id."""
    if context.mask is not None:
        input_ids = input_ids.masked_fill(~context.mask, 0)
    for extreme in input_ids.aminmax():
        check_token(int(extreme), vocab_size)
    return input_ids


def check_token(token: int, vocab_size: int, name: str = "Token id") -> None:
    if not 0 <= token < vocab_size:
        raise UsageError(
            f"{name} {token} is out of range: the vocabulary has ids 0 to {vocab_size - 1}. "
            "Use the tokenizer that belongs to this model."
        )
