"""The original `mamba_ssm` package saves folders that have no `model_type`. They can only be read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from blockport.converters.core.checkpoint import Weights
from blockport.converters.core.draft import DEFAULT, UNSUPPORTED, Draft
from blockport.converters.core.log import IMPLIED, TENSORS
from blockport.converters.formats.huggingface.families.attention import attentions
from blockport.converters.formats.huggingface.families.ssm import BACKBONE
from blockport.converters.formats.huggingface.templates import layouts, parts
from blockport.converters.formats.huggingface.templates.family import Family
from blockport.converters.formats.huggingface.templates.keys import (
    Choice,
    Keys,
    Setting,
    Template,
    key,
    named,
    read_template,
)
from blockport.converters.formats.huggingface.templates.parts import QKV, biases
from blockport.converters.formats.huggingface.templates.tensors import GATE, UP, under
from blockport.converters.rewrites.rotary import deinterleave_rotary
from blockport.model.config import ModelConfig

_WITHOUT_EFFECT = (
    *("dt_min", "dt_max", "dt_init", "dt_scale", "dt_init_floor", "conv_init", "A_init_range"),
    *("use_fast_path", "use_mem_eff_path", "sequence_parallel"),
)
_BIASES = key("ssm_cfg.bias", False), key("ssm_cfg.conv_bias", True)
_INNER = parts.expanded("ssm_cfg.expand", 2560, "d_model")
_SHARED = {"d_inner": _INNER, "convolution_layer.kernel_size": key("ssm_cfg.d_conv", 4)}
_SSM = Choice(
    named("ssm_cfg.layer", "Mamba1", {"Mamba1": "mamba", "Mamba2": "ssd"}),
    {
        "mamba": parts.mamba_1(
            *_BIASES, **_SHARED, state_size=key("ssm_cfg.d_state", 16), dt_rank=parts.step_rank("ssm_cfg.dt_rank")
        ),
        "ssd": parts.ssd(
            *_BIASES,
            **_SHARED,
            state_size=key("ssm_cfg.d_state", 128),
            head_size=key("ssm_cfg.headdim", 64),
            head_groups=key("ssm_cfg.ngroups", 1),
            chunk_size=key("ssm_cfg.chunk_size", 256),
            norm_before_gate=key("ssm_cfg.norm_before_gate", False),
            **parts.step_limits("ssm_cfg.dt_limit"),
        ),
    },
)
_ATTENTION = {
    "type": "attention",
    "heads": key("attn_cfg.num_heads", None),
    "head_groups": key("attn_cfg.num_heads_kv", None),
    "head_size": key("attn_cfg.head_dim", None),
    "softmax_scale": key("attn_cfg.softmax_scale", None),
    **biases(QKV, key("attn_cfg.qkv_proj_bias", True)),
    **biases(["dense"], key("attn_cfg.out_proj_bias", True)),
}
_MLP_SIZE = Setting(lambda keys: parts.round_up(keys.count("d_intermediate", 1), 128), lambda _: {})
_INTERLEAVED = "attn_cfg.rotary_emb_interleaved"


def detect(document: Mapping[str, Any]) -> bool:
    return "model_type" not in document and "d_model" in document and "n_layer" in document


def _attention_options(keys: Keys) -> Template:
    if not keys.typed("attn_cfg.causal", bool, False):
        raise keys.refuse(
            "attn_cfg.causal", "expected true; without it these layers look ahead, as no decoder may", UNSUPPORTED
        )
    if keys.get("attn_cfg.num_heads") is None:
        raise keys.refuse("attn_cfg.num_heads", "this key is required", "Add it")
    keys.require("attn_cfg.mlp_dim", 0, "an MLP inside the attention layer is not supported")
    keys.log.keep(keys.sources("attn_cfg.causal"), IMPLIED, "Attention is always causal.")
    keys.log.drop(keys.sources(_INTERLEAVED, "attn_cfg.rotary_emb_dim", "attn_cfg.d_conv"), DEFAULT)
    if keys.typed(_INTERLEAVED, bool, False):
        keys.log.keep(keys.sources(_INTERLEAVED), TENSORS, "The query and key rows are reordered to halves.")
    options: dict[str, Any] = {}
    theta = keys.positive("attn_cfg.rotary_emb_base", 1e4)
    if rotated := keys.count("attn_cfg.rotary_emb_dim", 0, least=0):
        usual = keys.count("d_model", 2560) // keys.count("attn_cfg.num_heads", 1)
        size = keys.count("attn_cfg.head_dim", usual)
        # A share times the size may fall just short of the whole number that it stands for.
        share = rotated / size if int(rotated / size * size) == rotated else (rotated + 0.5) / size
        options["rotary"] = {"type": "default", "theta": theta, "rotated_share": share}
    if keys.count("attn_cfg.d_conv", 0, least=0):
        options["convolution_layer"] = {"kernel_size": key("attn_cfg.d_conv", 4), "bias.enabled": True}
    return options


@dataclass(frozen=True, kw_only=True)
class _MambaSSM(Family):
    def read_blocks(self, keys: Keys, native: Draft) -> None:
        for section in ("ssm_cfg", "attn_cfg"):
            keys.child(section)
        super().read_blocks(keys, native)
        has_mlp = keys.count("d_intermediate", 0, least=0)
        keys.log.drop(keys.sources("d_intermediate"), DEFAULT)
        for name, block in native.child("blocks").sections():
            if has_mlp:
                read_template({"intermediate_size": _MLP_SIZE, "gated": True}, keys, block.child("mlp"))
            if name == "attention":
                read_template(_attention_options(keys), keys, block.child("mixer"))
                block.credit("mixer.rotary.theta", keys.sources("attn_cfg.rotary_emb_base"))
                block.credit("mixer.rotary.rotated_share", keys.sources("attn_cfg.rotary_emb_dim"))
                keys.require_known("attn_cfg")
                continue
            keys.require("ssm_cfg.D_has_hdim", False, "a skip weight for each channel is not supported")
            keys.require("ssm_cfg.d_ssm", _INNER.read(keys), "an MLP inside the mixer is not supported")
            if block.get("mixer.type") == "ssd" and not keys.typed("ssm_cfg.rmsnorm", bool, True):
                block.set("mixer.normalization", None, None, keys.sources("ssm_cfg.rmsnorm"))
            keys.require_known("ssm_cfg", _WITHOUT_EFFECT)
        keys.drop("fused_add_norm", "It only chooses a kernel.")

    def finish_tensors(self, keys: Keys, config: ModelConfig, tensors: Weights) -> Weights:
        if not keys.get(_INTERLEAVED) or not attentions(config):
            return tensors
        keys.log.note("The rows of queries and keys were reordered from interleaved rotary pairs to halves.")
        return deinterleave_rotary(tensors, config, lambda *_: True)


MAMBA_SSM = _MambaSSM(
    name="mamba_ssm",
    model={
        "hidden_size": key("d_model", 2560),
        "embeddings.vocab_size": parts.padded_vocabulary(50277, 8),
        "embeddings.full_precision_residual": key("residual_in_fp32", True),
        "tied_embedding_weight": key("tie_embeddings", True),
    },
    norm={
        "type": Setting(lambda keys: "rms_norm" if keys.typed("rms_norm", bool, True) else "layer_norm", lambda _: {})
    },
    blocks={"mamba": {"mixer": _SSM}, "attention": {"mixer": _ATTENTION}},
    layout=layouts.indexed("attn_layer_idx", "attention", "mamba", 64, "n_layer"),
    spellings=(
        BACKBONE.but(embeddings="embedding", norms=("norm", "norm2")).with_modules(
            attention=under("mixer", {"in_proj": QKV, "conv1d": "convolution", "out_proj": "dense"}),
            mlp=under("mlp", {"fc1": (UP, GATE), "fc2": "layer_2"}),
        ),
    ),
    token_ids=(None, None, None),
)
