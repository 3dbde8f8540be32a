"""This module translates the settings of Megatron's attention, Mamba-2 and gated delta net layers."""

from blockport.converters.core.draft import Leaf, Tree
from blockport.converters.formats.megatron import rotary
from blockport.converters.formats.megatron.mlps import activation, biased
from blockport.converters.formats.megatron.settings import Settings


def norm(settings: Settings, kind: str | None = None) -> Tree:
    usual = "rms_norm" if settings.get("normalization", "LayerNorm") == "RMSNorm" else "layer_norm"
    return {
        "type": settings.leaf(kind or usual, "normalization"),
        "epsilon": settings.take("layernorm_epsilon", 1e-5),
        "zero_centered": settings.take("layernorm_zero_centered_gamma", False),
    }


def window(settings: Settings) -> Leaf | None:
    """Megatron counts the keys on each side of a token, and takes -1 for no limit."""
    if not settings.raw("window_size"):
        return None
    before, after = settings.numbers("window_size", 2)
    if after:
        raise settings.refuse("window_size", "it reaches later tokens, which blockport's attention never sees")
    return None if before == -1 else settings.leaf(before + 1, "window_size", reason="It counts the token itself too.")


def _any_attention(settings: Settings, windowed: bool) -> Tree:
    settings.require("softmax_type", "vanilla", lacks="attention sinks")
    tree: Tree = {
        "heads": settings.size("num_attention_heads"),
        "dropout": settings.take("attention_dropout", 0.0),
        "dense_layer": biased(settings, "add_bias_linear"),
    }
    if windowed and (size := window(settings)):
        tree["window_size"] = size
    return tree


def attention(settings: Settings, *, windowed: bool, rotated: bool, normed: bool, hybrid: bool) -> Tree:
    settings.require("multi_latent_attention", False, lacks="plain attention among latent attention")
    heads = settings.count("num_attention_heads")
    grouped = settings.provider or settings.flag("group_query_attention")
    inputs = ["query_layer", "key_layer", "value_layer"] + ["output_gate_layer"] * settings.flag(
        "attention_output_gate"
    )
    tree: Tree = {
        "type": Leaf("attention"),
        **_any_attention(settings, windowed),
        "head_groups": settings.size("num_query_groups", heads) if grouped else settings.size("num_attention_heads"),
        "head_size": settings.size("kv_channels", max(settings.count("hidden_size") // heads, 1)),
        **{name: biased(settings, "add_bias_linear", "add_qkv_bias") for name in inputs},
    }
    if rotated:
        tree["rotary"] = rotary.of_attention(settings, hybrid=hybrid)
    if settings.provider and settings.raw("softmax_scale") is not None:
        tree["softmax_scale"] = settings.take("softmax_scale", 1.0)
    if settings.flag("qk_l2_norm"):
        if hybrid or settings.provider or settings.get("transformer_impl", "local") == "local":
            raise settings.refuse("qk_l2_norm", "this layer spec applies it in some versions and ignores it in others")
        kind, epsilon = settings.leaf("fixed_rms_norm", "qk_l2_norm"), settings.take("layernorm_epsilon", 1e-5)
        tree |= {name: {"type": kind, "epsilon": epsilon} for name in ("query_norm", "key_norm")}
    elif normed:
        tree |= {"query_norm": norm(settings), "key_norm": norm(settings)}
    return tree


def latent_attention(settings: Settings, *, windowed: bool) -> Tree:
    settings.require("attention_output_gate", False, lacks="gate on latent attention")
    head_size, shared = settings.count("qk_head_dim"), settings.count("qk_pos_emb_head_dim")
    rotation, sharpening = rotary.of_latent_attention(settings)
    tree: Tree = {
        "type": settings.leaf("latent_attention", "multi_latent_attention"),
        **_any_attention(settings, windowed),
        "key_value_rank": settings.size("kv_lora_rank"),
        "head_size": settings.size("qk_head_dim"),
        "shared_key_size": settings.size("qk_pos_emb_head_dim"),
        "value_head_size": settings.size("v_head_dim"),
        "rotary": rotation,
        "interleaved_rotary": Leaf(True),
        "softmax_scale": settings.leaf((head_size + shared) ** -0.5 * sharpening * sharpening, "mscale_all_dim"),
        "normalization": norm(settings) if settings.flag("qk_layernorm") else {"type": Leaf("none")},
    }
    if settings.raw("q_lora_rank") is not None:
        tree["query_rank"] = settings.size("q_lora_rank")
    return tree


def ssd(settings: Settings) -> Tree:
    heads, size = settings.optional("mamba_num_heads", int), settings.count("mamba_head_dim", 64)
    inner = 2 * settings.count("hidden_size") if heads is None else heads * size
    return {
        "type": Leaf("ssd"),
        "d_inner": settings.leaf(inner, "mamba_num_heads"),
        "head_size": settings.size("mamba_head_dim", 64),
        "head_groups": settings.size("mamba_num_groups", 8),
        "state_size": settings.size("mamba_state_dim", 128),
        "chunk_size": settings.size("mamba_chunk_size", 128),
        "convolution_layer": {"kernel_size": Leaf(4), "activation": Leaf("silu"), "bias": {"enabled": Leaf(True)}},
        "normalization": {
            "type": Leaf("rms_norm"),
            "epsilon": Leaf(1e-5, reason="Megatron's Mamba layer has this epsilon, whatever its other norms have."),
        },
    }


def gated_delta_net(settings: Settings) -> Tree:
    settings.require("normalization", "RMSNorm", lacks="LayerNorm inside a gated delta net")
    if (gate := activation(settings)).value != "silu":
        raise settings.refuse("gated_linear_unit", f"a gated delta net needs silu, but the activation is {gate.value}")
    return {
        "type": Leaf("gdn"),
        "key_heads": settings.size("linear_num_key_heads"),
        "value_heads": settings.size("linear_num_value_heads"),
        "key_head_dim": settings.size("linear_key_head_dim"),
        "value_head_dim": settings.size("linear_value_head_dim"),
        "convolution_layer": {"kernel_size": settings.size("linear_conv_kernel_dim"), "activation": gate},
        "normalization": norm(settings, "gated_rms_norm"),
    }
