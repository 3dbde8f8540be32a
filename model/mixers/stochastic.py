import torch
from torch import Tensor, nn

from blockport.errors import ConfigError
from blockport.model.config.mixer import MixerConfig, StochasticMixerConfig
from blockport.model.config.section import known
from blockport.model.context import Context


def named_mixers(configs: dict[str, MixerConfig], hidden_size: int) -> nn.ModuleDict:
    mixers = nn.ModuleDict()
    for name, config in configs.items():
        if hasattr(mixers, name):
            raise ConfigError(f"A mixer cannot be named `{name}`, which torch modules reserve. Rename it.")
        mixers[name] = config.get_layer(hidden_size)
    return mixers


class StochasticMixer(nn.Module):
    takes_packed_rows = True

    def __init__(self, config: StochasticMixerConfig, hidden_size: int) -> None:
        super().__init__()
        self.config = config
        self.mixers = named_mixers(config.mixers, hidden_size)

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        # A cache holds the past of one mixer only.
        name = self._draw() if self.training and context.state is None else known(self.config.main_mixer_name)
        return context.mix(self.mixers[name], hidden)

    def _draw(self) -> str:
        weights = self.config.sampling_weights or dict.fromkeys(self.mixers, 1.0)
        names = sorted(weights)
        return names[int(torch.multinomial(torch.tensor([weights[name] for name in names], device="cpu"), 1))]
