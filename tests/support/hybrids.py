"""This tiny hybrid has every mixer and every kind of MLP, and weights that are large enough to show a fault."""

import torch

import blockport
from blockport.model.config import ModelConfig

VOCABULARY = 32
SCALED = {"input_multiplier": 0.7, "output_multiplier": 1.9}
ATTENTION = {"type": "attention", "heads": 2, "head_size": 4, "rotary": {"type": "default"}}
SSD = {"type": "ssd", "d_inner": 8, "head_size": 4, "state_size": 3}
MLP = {"intermediate_size": 6, "gated": True, "layer_2": SCALED}
MOE = {"type": "moe", "intermediate_size": 6, "experts": 3, "experts_per_token": 2, "gated": True}
INPUT_BLOCK = {
    "mixer": ATTENTION,
    "mlp": MLP,
    "reads_embeddings": True,
    "share_weights": True,
    "adapted_layers": ["key"],
}
BLOCKS = {
    "attention": {"mixer": {**ATTENTION, "convolution_layer": {}, "window_size": 5}, "mlp": MLP, "share_weights": True},
    "latent_attention": {
        "mixer": {"type": "latent_attention", "heads": 2, "key_value_rank": 4, "head_size": 4, "shared_key_size": 2},
        "mlp": MOE,
    },
    "mamba": {"mixer": {"type": "mamba", "d_inner": 8, "state_size": 3}, "mlp": {"type": "hybrid_moe", "routed": MOE}},
    "mamba_2": {"mixer": {"type": "mamba_2", "d_inner": 8, "d_xb": 4, "state_size": 2}},
    "discrete_mamba_2": {"mixer": {"type": "discrete_mamba_2", "n_qk_heads": 1, "n_v_heads": 2, "state_size": 3}},
    "ssd": {"mixer": SSD, "input_block": INPUT_BLOCK},
    "gdn": {"mixer": {"type": "gdn", "key_heads": 1, "value_heads": 2, "key_head_dim": 4, "value_head_dim": 4}},
    "kda": {"mixer": {"type": "kda", "heads": 2, "head_dim": 4}},
    "gated_convolution": {"mixer": {"type": "gated_convolution"}},
    "parallel": {"mixer": {"type": "parallel", "mixers": {"a": ATTENTION, "s": {**SSD, "x_layer": SCALED}}}},
    "stochastic": {"mixer": {"type": "stochastic", "mixers": {"s": SSD}}},
}


def write_hybrid(folder, *, tied=False, names=(*BLOCKS, "attention", "ssd")):
    config = {
        "hidden_size": 8,
        "embeddings": {"vocab_size": VOCABULARY, "embedding_scale": 1.5, "position_embeddings": {"enabled": True}},
        "blocks": {name: {**BLOCKS[name], "residual_scale": 0.3} for name in names},
        "block_pattern": list(names),
        "head": {"logits_scale_factor": 0.8},
        "tied_embedding_weight": tied,
    }
    torch.manual_seed(0)
    model = ModelConfig.parse(config).get_layer()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.2)
    blockport.save(model, folder)
    return folder
