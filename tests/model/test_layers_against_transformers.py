"""Our layers against transformers' own, holding the same perturbed weights."""

import pytest
import torch
import transformers
from torch.testing import assert_close
from transformers.models.jamba.modeling_jamba import JambaMambaMixer, JambaSparseMoeBlock
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaRotaryEmbedding
from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock, load_balancing_loss_func
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHMoE

from blockport.model.config import AttentionConfig, MambaConfig, MoEConfig, SSDConfig
from blockport.model.context import Context
from blockport.model.layers.moe import auxiliary_loss, route

HIDDEN, TIME = 16, 75


def perturbed(module):
    """The module's tensors, after setting them to large random values."""
    weights = module.eval().state_dict()
    for name, weight in weights.items():
        weight.normal_(1.0 if "norm" in name else 0.0, 0.3)
    return weights


def rename(weights, **names):
    return {".".join(names.get(part, part) for part in key.split(".")): value for key, value in weights.items()}


def split_input_projection(weights, **widths):
    for kind in ("weight", "bias"):
        parts = weights.pop(f"in_proj.{kind}").split(list(widths.values()))
        weights |= {f"in_proj.{name}.{kind}": part for name, part in zip(widths, parts, strict=True)}
    return weights


@torch.no_grad()
def assert_same_output(config, weights, theirs):
    ours = config.get_layer(HIDDEN).eval()
    ours.load_state_dict(weights)
    hidden = torch.randn(2, TIME, HIDDEN)
    expected = theirs(hidden)
    for backend in ("torch", "reference"):
        found = ours(hidden, Context.start(torch.zeros(2, TIME, dtype=torch.int64), backend))
        assert_close(found, expected, rtol=0, atol=1e-5 * float(expected.abs().max()))


@pytest.mark.parametrize(("groups", "limits"), [(1, (0.0, 1e9)), (2, (0.4, 0.9))])
def test_ssd(groups, limits):
    sizes = {"hidden_size": HIDDEN, "num_heads": 8, "head_dim": 4, "state_size": 5, "n_groups": groups}
    theirs = Mamba2Mixer(transformers.Mamba2Config(**sizes, chunk_size=16, use_bias=True, time_step_limit=limits), 0)
    weights = rename(perturbed(theirs), conv1d="convolution")
    split_input_projection(weights, z=32, x=32, b=5 * groups, c=5 * groups, dt=8)
    config = SSDConfig(head_size=4, state_size=5, head_groups=groups, min_step_size=limits[0], max_step_size=limits[1])
    assert_same_output(config, weights, theirs)


def test_mamba_with_jambas_norms():
    sizes = {"hidden_size": HIDDEN, "mamba_d_state": 5, "mamba_dt_rank": 3}
    theirs = JambaMambaMixer(transformers.JambaConfig(**sizes, mamba_proj_bias=True, use_mamba_kernels=False), 0)
    norms = {f"{part}_layernorm": f"{part}_norm" for part in ("dt", "b", "c")}
    weights = split_input_projection(rename(perturbed(theirs), conv1d="convolution", **norms), x=32, z=32)
    options = {name: {"type": "rms_norm", "epsilon": 1e-6} for name in norms.values()}
    assert_same_output(MambaConfig.parse({"state_size": 5, "dt_rank": 3, **options}), weights, theirs)


@pytest.mark.parametrize("kind", ["default", "linear", "llama3", "yarn"])
def test_attention_with_each_rotary(kind):
    stretch = {"factor": 4.0, "original_max_position_embeddings": 32}
    our_stretch = {"scale_factor": 4.0, "original_context_length": 32}
    their_options, our_options = {
        "default": ({}, {}),
        "linear": ({"factor": 4.0}, {"scale_factor": 4.0}),
        "llama3": ({**stretch, "low_freq_factor": 1.0, "high_freq_factor": 4.0}, our_stretch),
        "yarn": (stretch, our_stretch),
    }[kind]
    their_config = transformers.LlamaConfig(
        hidden_size=HIDDEN,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=12,
        attention_bias=True,
        max_position_embeddings=128,
        rope_parameters={"rope_type": kind, "rope_theta": 50.0, **their_options},
        attn_implementation="sdpa",
    )
    theirs, rotary = LlamaAttention(their_config, 0), LlamaRotaryEmbedding(their_config)
    weights = rename(perturbed(theirs), q_proj="query", k_proj="key", v_proj="value", o_proj="dense")
    options = {"heads": 8, "head_groups": 2, "head_size": 12, "rotary": {"type": kind, "theta": 50.0, **our_options}}
    angles = rotary(torch.empty(0), torch.arange(TIME)[None])
    assert_same_output(
        AttentionConfig.parse(options),
        weights,
        lambda hidden: theirs(hidden, position_embeddings=angles, attention_mask=None)[0],
    )


@pytest.mark.parametrize("routing", ["aux_loss", "softmax"])
def test_softmax_routings(routing):
    sizes = {"hidden_size": HIDDEN, "intermediate_size": 7, "num_experts_per_tok": 2}
    if routing == "aux_loss":
        theirs, router = MixtralSparseMoeBlock(transformers.MixtralConfig(**sizes, num_local_experts=5)), "gate"
    else:
        theirs, router = JambaSparseMoeBlock(transformers.JambaConfig(**sizes, num_experts=5)), "router"
    stored = perturbed(theirs)
    weights = {
        "router.weight": stored[f"{router}.weight"],
        "layer_1.weight": stored["experts.gate_up_proj"],
        "layer_2.weight": stored["experts.down_proj"],
    }
    config = MoEConfig(intermediate_size=7, gated=True, experts=5, experts_per_token=2, routing=routing)
    assert_same_output(config, weights, theirs)


@pytest.mark.parametrize(("groups", "kept", "normalize"), [(1, 1, False), (4, 2, True)])
def test_sigmoid_routing(groups, kept, normalize):
    theirs = NemotronHMoE(
        transformers.NemotronHConfig(
            hidden_size=HIDDEN,
            moe_intermediate_size=7,
            moe_shared_expert_intermediate_size=7,
            n_routed_experts=12,
            num_experts_per_tok=3,
            n_group=groups,
            topk_group=kept,
            norm_topk_prob=normalize,
            routed_scaling_factor=2.5,
        )
    )
    stored = perturbed(theirs)
    weights = {"router.weight": stored["gate.weight"], "router_selection_bias": stored["gate.e_score_correction_bias"]}
    for ours, name in (("layer_1", "up_proj"), ("layer_2", "down_proj")):
        weights[f"{ours}.weight"] = torch.cat(
            [stored[f"experts.{name}"], stored[f"shared_experts.{name}.weight"][None]]
        )
    options = {
        "intermediate_size": 7,
        "activation": "squared_relu",
        "experts": 13,
        "shared_experts": 1,
        "experts_per_token": 3,
        "routing": "sigmoid",
        "expert_groups": groups,
        "groups_per_token": kept,
        "normalize_weights": normalize,
        "routed_scale": 2.5,
        "router_selection_bias": {"enabled": True},
    }
    assert_same_output(MoEConfig.parse(options), weights, theirs)


def test_load_balancing_loss():
    config = MoEConfig(experts=6, shared_experts=1, experts_per_token=2, auxiliary_loss_coefficient=0.5)
    logits = torch.randn(40, 5) + torch.arange(5)
    chosen, _ = route(config, logits, None, training=True)
    assert_close(auxiliary_loss(config, logits, chosen), 0.5 * load_balancing_loss_func((logits,), 5, 2))
