from torch import Tensor, nn

from blockport.model.config.mixer import ParallelMixerConfig
from blockport.model.context import Context
from blockport.model.mixers.stochastic import named_mixers


class ParallelMixer(nn.Module):
    def __init__(self, config: ParallelMixerConfig, hidden_size: int) -> None:
        super().__init__()
        self.mixers = named_mixers(config.mixers, hidden_size)

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        first, *others = (mixer(hidden, context) for mixer in self.mixers.values())
        output: Tensor = sum(others, first)
        return output
