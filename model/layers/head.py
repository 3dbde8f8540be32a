import torch
from torch import Tensor, nn
from torch.nn import functional as F

from blockport.model.config.model import HeadConfig
from blockport.model.kernels.functions import cast


class Head(nn.Module):
    def __init__(self, config: HeadConfig, hidden_size: int, vocab_size: int | None) -> None:
        super().__init__()
        self.config = config
        self.output_weights = (
            None if vocab_size is None else config.output_weight.get_parameter(vocab_size, hidden_size)
        )
        self.final_norm = config.normalization.get_layer(hidden_size)

    def forward(self, hidden: Tensor, output_weights: Tensor) -> Tensor:
        """Compute the logits for the given rows of the output matrix, which need not be all of them."""
        return self.finish(F.linear(cast(self.final_norm(hidden), output_weights.dtype), output_weights))

    def finish(self, logits: Tensor) -> Tensor:
        """Scale and cap the product with the output matrix."""
        if self.config.logits_scale_factor != 1:
            logits = logits * self.config.logits_scale_factor
        cap = self.config.final_logit_softcap
        return logits if cap is None else cap * torch.tanh(logits / cap)
