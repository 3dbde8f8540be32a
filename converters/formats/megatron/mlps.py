"""This module translates the settings of Megatron's MLPs and mixtures of experts."""

from blockport.converters.core.draft import CORRECT_IT, Leaf, Tree
from blockport.converters.formats.megatron.settings import Settings

_ACTIVATIONS = {
    **{name: name for name in ("silu", "relu", "squared_relu")},
    **dict.fromkeys(("fast_gelu", "openai_gelu"), "gelu"),
    "gelu": "gelu_exact",
}
_BALANCING = "moe_router_load_balancing_type"
_ONLY_IN_TRAINING = ("aux_loss", "seq_aux_loss", "global_aux_loss", "none")

# Each row has a setting, the values with which it changes nothing, and what the model would need otherwise.
_REFUSED_WITH_EXPERTS: list[tuple[str, tuple[object, ...], str]] = [
    ("add_bias_linear", (False,), "biases in experts"),
    ("moe_router_score_function", ("softmax", "sigmoid"), "such router"),
    ("moe_expert_capacity_factor", (), "experts that drop tokens"),
    ("moe_expert_rank_capacity_factor", (), "experts that drop tokens"),
    ("moe_apply_probs_on_input", (False,), "routing weights on the experts' inputs"),
    ("moe_router_force_load_balancing", (False,), "random routing"),
    ("moe_router_force_biased", (), "random routing"),
    ("moe_router_topk_limited_devices", (), "routing that depends on devices"),
    ("moe_mlp_glu_interleave_size", (), "reader for interleaved gates"),
    ("moe_shared_expert_glu_interleave_size", (), "reader for interleaved gates"),
]


def biased(settings: Settings, *flags: str) -> Tree:
    return {"bias": {"enabled": settings.leaf(any(map(settings.flag, flags)), *flags)}}


def activation(settings: Settings) -> Leaf:
    if settings.provider:
        sources: tuple[str, ...] = ("activation_func",)
        if (stated := settings.target("activation_func")) not in _ACTIVATIONS:
            problem = f"blockport's model has no {stated!a}" if stated else "the config does not record it"
            raise settings.refuse("activation_func", problem)
        name = _ACTIVATIONS[stated]
    else:
        settings.require("quick_geglu", False, lacks="such activation")
        sources = tuple(filter(settings.flag, ("squared_relu", "swiglu")))
        name = "squared_relu" if "squared_relu" in sources else "silu" if sources else "gelu_exact"
    if name != "gelu_exact":
        return settings.leaf(name, *sources)
    for flag in filter(settings.flag, ("use_te_activation_func", "use_transformer_engine_op_fuser")):
        raise settings.refuse(flag, "the checkpoint does not say which GELU that version of Transformer Engine had")
    if settings.flag("bias_activation_fusion"):
        return settings.leaf("gelu", "bias_activation_fusion", reason="The fused GELU is the tanh approximation.")
    return settings.leaf(name, *sources)


def _feed_forward(settings: Settings, width: str) -> Tree:
    settings.require("activation_func_clamp_value", lacks="clamped activation")
    settings.require("glu_linear_offset", 0, lacks="offset in a gated MLP")
    return {
        "intermediate_size": settings.size(width),
        "gated": settings.take("gated_linear_unit", False),
        "activation": activation(settings),
    }


def dense(settings: Settings, width: str) -> Tree:
    layers: Tree = {name: biased(settings, "add_bias_linear") for name in ("layer_1", "layer_2")}
    return {"type": Leaf("mlp"), **_feed_forward(settings, width), **layers}


def experts(settings: Settings) -> Tree:
    for name, allowed, lacks in _REFUSED_WITH_EXPERTS:
        settings.require(name, *allowed, lacks=lacks)
    routed: Tree = {
        "type": Leaf("moe"),
        **_feed_forward(settings, "moe_ffn_hidden_size" if settings.raw("moe_ffn_hidden_size") else "ffn_hidden_size"),
        "experts": settings.size("num_moe_experts"),
        "experts_per_token": settings.size("moe_router_topk", 2),
        **_routing(settings),
    }
    if settings.raw("moe_latent_size"):
        routed["latent_size"] = settings.size("moe_latent_size")
    if settings.raw("moe_shared_expert_intermediate_size") is None:
        return routed
    shared = dense(settings, "moe_shared_expert_intermediate_size")
    if settings.flag("moe_shared_expert_gate"):
        shared["output_gate_layer"] = {"bias": {"enabled": settings.leaf(False, "moe_shared_expert_gate")}}
    return {"type": Leaf("hybrid_moe"), "dense": shared, "routed": routed}


def _routing(settings: Settings) -> Tree:
    score, early = "moe_router_score_function", "moe_router_pre_softmax"
    if not isinstance(settings.raw(_BALANCING), list):  # Only auxiliary losses can be combined in a list.
        settings.require(_BALANCING, *_ONLY_IN_TRAINING, "sinkhorn", lacks="such balancing")
        if settings.raw(_BALANCING) == "sinkhorn":  # It ignores all the other settings of the router.
            return {"routing": settings.take(_BALANCING, "sinkhorn")}
    chosen, sigmoid = settings.count("moe_router_topk", 2), settings.get(score, "softmax") == "sigmoid"
    kind = "sigmoid" if sigmoid else "softmax" if settings.flag(early) else "aux_loss"
    scale = settings.get("moe_router_topk_scaling_factor", 1.0) or 1.0
    tree: Tree = {
        "routing": settings.leaf(kind, score, early),
        "normalize_weights": Leaf(sigmoid and chosen > 1),
        "routed_scale": settings.leaf(scale, "moe_router_topk_scaling_factor"),
    }
    if settings.flag(bias := "moe_router_enable_expert_bias"):
        if not sigmoid:
            raise settings.refuse(bias, "Megatron allows it only with sigmoid scores", CORRECT_IT)
        tree["router_selection_bias"] = {"enabled": settings.take(bias, True)}
    kept, groups = settings.get("moe_router_group_topk", 0), settings.count("moe_router_num_groups", 1)
    if kept and kept != groups:
        # Megatron ranks a group by the sum of its best `chosen // kept` scores, and blockport by that of its best two.
        if kind == "aux_loss" or chosen // kept != min(2, settings.count("num_moe_experts") // groups):
            problem = f"it ranks each group by its best {chosen // kept} {'logits' if kind == 'aux_loss' else 'scores'}"
            raise settings.refuse("moe_router_group_topk", f"{problem}, and blockport's model by its best 2 scores")
        tree["expert_groups"] = settings.size("moe_router_num_groups")
        tree["groups_per_token"] = settings.size("moe_router_group_topk")
    return tree
