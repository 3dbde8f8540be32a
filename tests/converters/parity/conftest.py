"""The parity tests make their checkpoints with the `factory` fixture."""

import functools
import itertools

import pytest
import torch

import blockport


class CheckpointFactory:
    """This class writes small checkpoints, and altered copies of them."""

    def __init__(self, root):
        self._paths = (root / str(number) for number in itertools.count())
        self._load = functools.cache(blockport.load)

    def path(self):
        return next(self._paths)

    def make(self, blocks, *, noise=0.3, **options):
        """Without noise, the weights are those of `blockport init`."""
        config = {"hidden_size": 24, "embeddings": {"vocab_size": 300}, "blocks": blocks, "block_pattern": list(blocks)}
        blockport.init({**config, **options}, folder := self.path())
        generator = torch.Generator().manual_seed(1)

        def shake(weights):
            for tensor in weights.values():
                tensor.add_(torch.randn(tensor.shape, generator=generator), alpha=noise)

        return self.alter(folder, shake) if noise else folder

    def alter(self, source, edit=None, settings=None, *, dtype=torch.float32, to="blockport"):
        """`edit` changes the state dict in place. `settings` maps dotted paths of the config to new values."""
        model = self._load(source)
        weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        config = model.config.model_dump()
        for path, value in (settings or {}).items():
            *parents, key = path.split(".")
            section = config
            for parent in parents:
                section = section[parent]
            section[key] = value
        if edit:
            edit(weights)
        with torch.device("meta"):
            altered = blockport.ModelConfig.parse(config).get_layer()
        altered.load_state_dict({name: weights[name].contiguous() for name in altered.state_dict()}, assign=True)
        blockport.save(altered.to(dtype), folder := self.path(), to=to)
        return folder

    def convert(self, source, to, **options):
        return blockport.convert(source, self.path(), to=to, verify=True, **options)


@pytest.fixture(scope="session")
def factory(tmp_path_factory):
    return CheckpointFactory(tmp_path_factory.mktemp("parity"))
