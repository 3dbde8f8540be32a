"""Every mixer and every kind of MLP is held to the same checks."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close

from blockport.model.cache import Cache
from blockport.model.config import MixerConfig
from blockport.model.config.mlp import MLPBaseConfig
from blockport.model.context import Context
from blockport.model.language_model import LanguageModel

RMS = {"type": "rms_norm"}
ATTENTION = {"type": "attention", "heads": 6, "head_groups": 2, "head_size": 8, "rotary": {"type": "default"}}
LATENT = {"type": "latent_attention", "heads": 3, "key_value_rank": 7, "head_size": 5, "shared_key_size": 4}
KDA = {"type": "kda", "heads": 3, "head_dim": 5, "add_linear_biases": True}
MAMBA = {"type": "mamba", "d_inner": 20, "state_size": 5, "dt_rank": 3}
MAMBA_2 = {"type": "mamba_2", "d_inner": 24, "d_xb": 8, "state_size": 4, "dt_rank": 3}
SSD = {"type": "ssd", "d_inner": 24, "head_size": 4, "head_groups": 2, "state_size": 5}
MOE = {"type": "moe", "intermediate_size": 7, "experts": 5, "shared_experts": 1, "experts_per_token": 2, "gated": True}
ON = {"enabled": True}
SCALED = {"input_multiplier": 0.7, "output_multiplier": 1.9}
MIXERS = {
    "attention": ATTENTION,
    "attention-window": {**ATTENTION, "window_size": 5, "rotary": {"type": "yarn", "rotated_share": 0.5}},
    "attention-window-1": {**ATTENTION, "window_size": 1},
    "attention-norms": {**ATTENTION, "shared_key_value": True, "query_norm": RMS, "key_norm": {}, "value_norm": RMS},
    "attention-gated": {
        **ATTENTION,
        "output_gate_layer": {},
        "norm_across_heads": True,
        "query_norm": RMS,
        "key_norm": {},
    },
    "latent_attention": {**LATENT, "query_rank": 6, "rotary": {"type": "default"}, "interleaved_rotary": True},
    "latent_attention-window": {**LATENT, "shared_key_size": 0, "value_head_size": 8, "window_size": 5},
    "mamba": MAMBA,
    "mamba-norms": {**MAMBA, "dt_norm": RMS, "b_norm": {}, "c_norm": RMS, "convolution_layer": {"kernel_size": 1}},
    "mamba_2": MAMBA_2,
    "mamba_2-repeat-after": {**MAMBA_2, "repeat_kv_before_conv": False, "add_linear_biases": False},
    "discrete_mamba_2": {"type": "discrete_mamba_2", "d_inner": 24, "n_qk_heads": 2, "n_v_heads": 6, "state_size": 5},
    "ssd": SSD,
    "ssd-norm-first": {**SSD, "norm_before_gate": True, "min_step_size": 0.02, "max_step_size": 0.2},
    "gdn": {
        "type": "gdn",
        "key_heads": 2,
        "value_heads": 6,
        "key_head_dim": 5,
        "value_head_dim": 3,
        "add_linear_biases": True,
    },
    "kda": KDA,
    "kda-negative": {**KDA, "negative_eigenvalues": True},
    "stochastic": {"type": "stochastic", "mixers": {"a": ATTENTION, "m": MAMBA}, "main_mixer_name": "m"},
    "gated_convolution": {"type": "gated_convolution", "convolution_layer": {"kernel_size": 3}},
    "parallel": {"type": "parallel", "mixers": {"ssm": {**SSD, "x_layer": SCALED}, "attention": ATTENTION}},
}
MLPS = {
    "mlp": {"intermediate_size": 7, "pre_norm": RMS, "post_norm": {}, "output_gate_layer": {}},
    "mlp-multipliers": {"intermediate_size": 7, "gated": True, "gate_multiplier": 0.6, "layer_2": SCALED},
    "moe": {**MOE, "router_normalization": RMS, "router_scale": ON, "router_per_expert_scale": ON, "pre_norm": RMS},
    "moe-sinkhorn": {**MOE, "routing": "sinkhorn"},
    "moe-latent": {**MOE, "latent_size": 6, "latent_output_layer": {"bias": ON}},
    "moe-sigmoid": {**MOE, "routing": "sigmoid", "expert_groups": 2, "router_selection_bias": ON},
    "hybrid_moe": {"type": "hybrid_moe", "dense": {"gated": True}, "routed": MOE, "post_norm": RMS},
}
BLOCKS = {name: {"mixer": mixer} for name, mixer in MIXERS.items()} | {name: {"mlp": mlp} for name, mlp in MLPS.items()}
BLOCKS["input_block"] = {
    "share_weights": False,
    "mixer": MIXERS["gated_convolution"],
    "input_block": {
        "mixer": ATTENTION,
        "mlp": {"intermediate_size": 7, "gated": True},
        "reads_embeddings": True,
        "share_weights": True,
        "adapted_layers": ["query", "value", "layer_1"],
        "adapter_rank": 3,
    },
}
EXACT = {"rtol": 1e-9, "atol": 1e-9}


@pytest.fixture(params=BLOCKS)
def model(request, make_model):
    """The block runs twice with shared weights, so each use needs a cache of its own."""
    return make_model({"block": {"share_weights": True, **BLOCKS[request.param]}}, num_blocks=2)


@pytest.fixture
def ids():
    return torch.randint(23, (3, 21))


def test_no_type_is_left_out():
    for family, cases in ((MixerConfig, MIXERS), (MLPBaseConfig, MLPS)):
        ours = {name for name, variant in family.variants.items() if variant.__module__.startswith("blockport.")}
        assert ours == {case.get("type", "mlp") for case in cases.values()}


def test_config_lists_the_tensors_of_the_module(model):
    listed = {name: spec.shape for name, spec in model.config.tensors().items()}
    assert {name: parameter.shape for name, parameter in model.named_parameters()} == listed
    assert model.state_dict().keys() == listed.keys()


def test_survives_the_meta_device_and_copying(model, ids):
    with torch.device("meta"):
        loaded = LanguageModel(model.config).eval()
    loaded.load_state_dict(model.state_dict(), assign=True)
    for other in (loaded, pickle.loads(pickle.dumps(model))):
        shared = "input_block.body" if other.decoder[0].input_block else ""
        assert other.decoder[0].get_submodule(shared) is other.decoder[1].get_submodule(shared)
        assert torch.equal(other(ids), model(ids))


@torch.no_grad()
def test_backends_agree(model):
    ids = torch.randint(23, (2, 70))
    fast = model(ids)
    model.backend = "reference"
    assert_close(fast, model(ids), **EXACT)


@pytest.mark.parametrize("backend", ["torch", "reference"])
@torch.no_grad()
def test_cached_decoding_equals_the_full_pass(model, ids, backend):
    model.backend, cache = backend, Cache()
    pieces = [model(piece, cache=cache) for piece in ids.split([2, 1, 9, *[1] * 7, 2], 1)]
    assert_close(torch.cat(pieces, 1), model(ids), **EXACT)


@torch.no_grad()
def test_later_tokens_cannot_affect_earlier_ones(model, ids):
    changed = torch.cat([ids[:, :13], (ids[:, 13:] + 1) % 23], 1)
    before, after = model(ids), model(changed)
    assert_close(after[:, :13], before[:, :13], **EXACT)
    assert (after[:, 13] - before[:, 13]).abs().max() > 1e-2


@pytest.mark.parametrize("backend", ["torch", "reference"])
@torch.no_grad()
def test_rows_are_independent_of_each_other_and_of_padding(model, ids, backend):
    model.backend = backend
    spans = [(0, 21), (2, 17), (12, 21)]
    mask = torch.tensor([[start <= t < end for t in range(21)] for start, end in spans])
    together = model(ids, mask)

    # The first piece holds nothing but padding for the last row.
    cache, left = Cache(), mask.cumsum(1) > 0
    sizes = [8, 6, *[1] * 7]
    cached = torch.cat(
        [model(*piece, cache) for piece in zip(ids.split(sizes, 1), left.split(sizes, 1), strict=True)], 1
    )
    assert together.isfinite().all()
    for row, (start, end) in enumerate(spans):
        alone = model(ids[row : row + 1, start:end])[0]
        assert_close(together[row, start:end], alone, **EXACT)
        assert_close(cached[row, start:end], alone, **EXACT)


def test_trains_on_a_batch_of_nothing_but_padding(model, ids):
    loss = model.train().loss(ids, attention_mask=torch.zeros_like(ids))
    loss.backward()
    assert loss == 0
    assert not any(parameter.grad.any() for parameter in model.parameters() if parameter.grad is not None)


@pytest.mark.slow
def test_gradients_match_finite_differences(model):
    """Each parameter is moved along a random direction of its own."""
    ids = torch.randint(23, (2, 19))
    mask = torch.arange(19) >= torch.tensor([[0], [3]])
    model.loss(ids, attention_mask=mask).backward()
    for name, parameter in model.named_parameters():
        if parameter.grad is None:
            assert "mixers.a." in name or name.endswith("router_selection_bias")
            continue
        direction, step, losses = torch.randn_like(parameter), 1e-6, []
        with torch.no_grad():
            for move in (step, -2 * step):
                parameter.add_(direction, alpha=move)
                losses.append(model.loss(ids, attention_mask=mask))
            parameter.add_(direction, alpha=step)
        slope = (losses[0] - losses[1]) / (2 * step)
        assert_close((parameter.grad * direction).sum(), slope, rtol=1e-5, atol=1e-7, msg=name)


def test_gradients_flow_through_the_cache(model, ids):
    cache, weight = Cache(), model.embeddings.word_embeddings_weight
    pieces = torch.cat([model(piece, cache=cache) for piece in ids.split([12, 1, 1, 7], 1)], 1)
    cached, whole = (torch.autograd.grad(logits.square().mean(), weight) for logits in (pieces, model(ids)))
    assert_close(cached, whole, **EXACT)


@pytest.mark.parametrize("how", ["cast", "autocast"])
def test_runs_and_trains_in_bfloat16(model, ids, how):
    exact = model(ids)
    narrow = copy.deepcopy(model).to(torch.bfloat16 if how == "cast" else torch.float32)
    with torch.autocast("cpu", enabled=how == "autocast"):
        logits, loss = narrow(ids), narrow.loss(ids)
        assert len(narrow.generate([[1, 2, 3], [4]], 3)[1]) == 3
    loss.backward()
    assert logits.dtype == torch.bfloat16
    # The median, because rounding may send a token to another expert.
    assert (logits - exact).abs().median() < 0.05 * exact.std()
    assert all(parameter.grad.isfinite().all() for parameter in narrow.parameters() if parameter.grad is not None)


@torch.no_grad()
def test_scaling_the_declared_output_layers_scales_the_output(model, ids):
    block, hidden, context = model.decoder[0], torch.randn(*ids.shape, 12).double(), Context.start(ids)
    if config := block.config.mixer:
        layer, names = block.mixer, config.output_tensors(12)
    else:
        layer, block.mlp.post_norm = block.mlp, None
        last = tuple(f"{prefix}{leaf.output_module}." for prefix, leaf in block.config.mlp.leaves().items())
        names = [name for name in layer.state_dict() if name.startswith(last)]
    before = layer(hidden, context)
    for name in names:
        layer.get_parameter(name).mul_(3)
    assert before.any()
    assert_close(layer(hidden, context), 3 * before, **EXACT)
