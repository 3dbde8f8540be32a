"""The model tests build their small models with the `make_model` fixture."""

import pytest
import torch

from blockport.model.config import ModelConfig


@pytest.fixture
def make_model():
    """Builds a small model in eval mode. Fresh weights hide faults, so every parameter gets large noise."""

    def make(blocks, *, dtype=torch.float64, backend=None, noise=0.3, **options):
        data = {"hidden_size": 12, "embeddings": {"vocab_size": 23}, "blocks": blocks, "block_pattern": list(blocks)}
        model = ModelConfig.parse({**data, **options}).get_layer(backend).to(dtype).eval()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(torch.randn_like(parameter), alpha=noise)
        return model

    return make
