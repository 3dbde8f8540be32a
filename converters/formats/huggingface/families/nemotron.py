"""In Nemotron-H, every layer is one of Mamba-2, attention, an MLP or a mixture of experts."""

from typing import Any

from blockport.converters.formats.huggingface.families.ssm import BACKBONE
from blockport.converters.formats.huggingface.templates import layouts, parts
from blockport.converters.formats.huggingface.templates.family import Family, model
from blockport.converters.formats.huggingface.templates.keys import Keys, Setting, key
from blockport.converters.formats.huggingface.templates.tensors import ATTENTION, UNGATED, under, under_mtp
from blockport.model.config.model import MAX_BLOCKS

_LETTERS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "experts"}
_WORDS = {
    "linear_attention": "mamba",
    "mamba": "mamba",
    "full_attention": "attention",
    "attention": "attention",
    "mlp": "mlp",
    "moe": "experts",
}
_PATTERN, _LIST = "hybrid_override_pattern", "layers_block_type"


def _read_layout(keys: Keys) -> list[str]:
    keys.drop([layouts.DEPTH], "The list of layers decides.")
    pattern = layouts.spelled(keys, _PATTERN, list(keys.typed(_PATTERN, str, "ME*-")), _LETTERS)
    layers = pattern if keys.get(_LIST) is None else layouts.spelled(keys, _LIST, keys.typed(_LIST, list, []), _WORDS)
    if keys.get(_PATTERN) and pattern != layers:
        raise keys.refuse(
            _PATTERN, f"contradicts {_LIST}, which is the same setting in another spelling", "Remove one of the two"
        )
    if not 0 < len(layers) <= MAX_BLOCKS:
        raise keys.refuse(
            _PATTERN,
            f"expected from 1 to {MAX_BLOCKS} layers, found {len(layers)}",
            "Give one entry for each layer of the model",
        )
    return layers


def _write_layout(layers: list[str]) -> dict[str, Any]:
    letters = {name: letter for letter, name in _LETTERS.items()}
    return {layouts.DEPTH: len(layers), _PATTERN: "".join(letters[name] for name in layers)}


_NORM = parts.rms_norm("layer_norm_epsilon", 1e-5)
_UNGATED = {"gated": False, "activation": parts.activation("mlp_hidden_act", "relu2")}
_MLP_BIAS = key("mlp_bias", False)
_MLP = parts.mlp(21504, _MLP_BIAS, **_UNGATED)
_SSD = parts.ssd(
    key("use_bias", False),
    key("use_conv_bias", True),
    d_inner=Setting(
        lambda keys: keys.count("mamba_num_heads", 128) * keys.count("mamba_head_dim", 64),
        lambda place: {"mamba_num_heads": place.value // place.section["head_size"]},
    ),
    head_size=key("mamba_head_dim", 64),
    head_groups=key("n_groups", 8),
    state_size=key("ssm_state_size", 128),
    chunk_size=key("chunk_size", 128),
    normalization=_NORM,
    convolution_layer={"kernel_size": key("conv_kernel", 4), "activation": parts.activation("mamba_hidden_act")},
    **parts.step_limits("time_step_limit"),
)
_EXPERTS = {
    "type": "moe",
    **_UNGATED,
    "intermediate_size": key("moe_intermediate_size", 7688),
    "latent_size": key("moe_latent_size", None),
    "latent_input_layer.bias.enabled": _MLP_BIAS,
    "latent_output_layer.bias.enabled": _MLP_BIAS,
    "experts": key("n_routed_experts", 8),
    "experts_per_token": key("num_experts_per_tok", 2),
    "routing": "sigmoid",
    "normalize_weights": key("norm_topk_prob", True),
    "routed_scale": key("routed_scaling_factor", 1.0),
    "expert_groups": key("n_group", 1),
    "groups_per_token": key("topk_group", 1),
    "router_selection_bias.enabled": True,
}
_ROUTER = {
    "gate": "router",
    "gate.e_score_correction_bias": "router_selection_bias",
    "fc1_latent_proj": "latent_in",
    "fc2_latent_proj": "latent_out",
}
_STACKED = {"experts.up_proj": "layer_1.weight", "experts.down_proj": "layer_2.weight"}
_NAMES = BACKBONE.with_modules(
    attention=under("mixer", ATTENTION),
    mlp=under("mixer", UNGATED),
    shared=under("mixer.shared_experts", UNGATED),
    moe=under("mixer", {**_ROUTER, **under("experts.{e}", UNGATED)}),
)

NEMOTRON_H = Family(
    name="nemotron_h",
    architecture="NemotronHForCausalLM",
    model=model(4096, 131072),
    norm=_NORM,
    blocks={
        "mamba": {"mixer": _SSD},
        "attention": {"mixer": parts.attention(32, 8, head_size=key("head_dim", 128))},
        "mlp": {"mlp": _MLP},
        "experts": {
            "mlp": {
                "type": "hybrid_moe",
                "dense": {**_MLP, "intermediate_size": key("moe_shared_expert_intermediate_size", 7688)},
                "routed": _EXPERTS,
            }
        },
    },
    layout=layouts.Layout(_read_layout, _write_layout),
    spellings=(
        _NAMES,
        _NAMES.but(root="model.").with_modules(moe=under("mixer", {**_ROUTER, **_STACKED})),
        _NAMES.but(root="model."),
    ),
    aliases={
        "layer_types": _LIST,
        "num_local_experts": "n_routed_experts",
        "mamba_n_groups": "n_groups",
        "mamba_d_conv": "conv_kernel",
        "mamba_dt_limit": "time_step_limit",
        "mamba_conv_bias": "use_conv_bias",
        "mamba_chunk_size": "chunk_size",
    },
    token_ids=(1, 2, 0),
    context_length=4096,
    one_part_blocks=True,
    ties=False,
    skipped_heads=under_mtp,
    cache_needs_attention=True,
)
