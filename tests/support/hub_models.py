"""Tiny models written by transformers, with every parameter perturbed and all sizes distinct."""

import json
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

import blockport
from support.checkpoints import TOLERANCE

VOCABULARY = 97
INPUT_IDS = torch.randint(VOCABULARY, (2, 21), generator=torch.Generator().manual_seed(1))

_SIZES = {"vocab_size": VOCABULARY, "hidden_size": 48, "num_hidden_layers": 3}
_ATTENTION = {**_SIZES, "num_attention_heads": 8, "num_key_value_heads": 2, "intermediate_size": 40}
_LLAMA = {**_ATTENTION, "head_dim": 12, "rms_norm_eps": 0.02, "rope_theta": 500.0, "max_position_embeddings": 64}
_MAMBA = {**_SIZES, "state_size": 7, "conv_kernel": 3, "time_step_rank": 5, "layer_norm_epsilon": 0.02}
_SSM = {"mamba_d_state": 7, "mamba_d_conv": 3, "rms_norm_eps": 0.02}
_SSD = {**_SSM, "mamba_n_heads": 6, "mamba_n_groups": 2, "mamba_chunk_size": 8}
_GPT2 = {"vocab_size": VOCABULARY, "n_embd": 48, "n_layer": 3, "n_head": 4, "n_positions": 33}
_GRANITE = {
    **_ATTENTION,
    **_SSD,
    "layer_types": ["mamba", "attention", "mamba"],
    "shared_intermediate_size": 28,
    "num_local_experts": 5,
    "embedding_multiplier": 1.7,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.21,
    "logits_scaling": 1.3,
}
_NEMOTRON = {
    **{name: value for name, value in _ATTENTION.items() if name != "num_hidden_layers"},
    "hybrid_override_pattern": "M*-EM",
    "head_dim": 10,
    "layer_norm_epsilon": 0.02,
    "chunk_size": 8,
    "mamba_num_heads": 6,
    "mamba_head_dim": 12,
    "n_groups": 3,
    "ssm_state_size": 7,
    "conv_kernel": 3,
    "n_routed_experts": 9,
    "n_group": 3,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 1.5,
    "moe_intermediate_size": 20,
    "moe_shared_expert_intermediate_size": 28,
}
_MAMBA2 = {**_MAMBA, "num_heads": 6, "head_dim": 16, "n_groups": 2, "chunk_size": 8}
_STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 16}
_WINDOWS = {"use_sliding_window": True, "sliding_window": 5}
_LFM2 = {
    **_ATTENTION,
    "layer_types": ["conv", "full_attention", "conv"],
    "conv_L_cache": 5,
    "norm_eps": 0.02,
    "rope_theta": 500.0,
}
_FALCON_H1 = {
    **_LLAMA,
    **_SSD,
    **dict.fromkeys(("attention_bias", "mlp_bias", "mamba_proj_bias", "mamba_rms_norm"), True),
    "num_hidden_layers": 2,
    "mamba_d_ssm": 60,
    "embedding_multiplier": 1.7,
    "lm_head_multiplier": 0.8,
    "key_multiplier": 0.6,
    "attention_in_multiplier": 1.2,
    "attention_out_multiplier": 0.9,
    "ssm_in_multiplier": 0.7,
    "ssm_out_multiplier": 1.3,
    "ssm_multipliers": [0.5, 1.1, 1.4, 0.75, 1.6],
    "mlp_multipliers": [1.5, 0.4],
}
_ZAMBA2 = {
    **_SIZES,
    **_SSM,
    "num_hidden_layers": 4,
    "layers_block_type": ["hybrid", "mamba", "hybrid", "hybrid"],
    "num_attention_heads": 8,
    "intermediate_size": 40,
    "n_mamba_heads": 6,
    "mamba_ngroups": 2,
    "chunk_size": 8,
    "time_step_min": 0.04,
    "num_mem_blocks": 2,
    "adapter_rank": 5,
    "use_shared_attention_adapter": True,
    "use_mem_rope": True,
    "rope_theta": 300.0,
}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
_LINEAR = {"layer_types": ["linear_attention", "full_attention", "linear_attention"], "linear_conv_kernel_dim": 3}
_DELTA = {
    **_LLAMA,
    **_LINEAR,
    "head_dim": 16,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 7,
    "linear_value_head_dim": 5,
    "pad_token_id": None,
}
_DELTA_EXPERTS = {**_DELTA, **_EXPERTS, "shared_expert_intermediate_size": 28}
_LATENT = {
    **_ATTENTION,
    "num_key_value_heads": 8,
    "rms_norm_eps": 0.02,
    "kv_lora_rank": 11,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 6,
    "v_head_dim": 7,
    "moe_intermediate_size": 12,
    "num_local_experts": 9,
    "n_group": 3,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "n_shared_experts": 2,
    "pad_token_id": None,
}
_ALTERNATING = {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"], "sliding_window": 5}
_GEMMA = {
    **{name: value for name, value in _LLAMA.items() if name != "rope_theta"},
    **_ALTERNATING,
    "final_logit_softcapping": 3.0,
}
_GEMMA4 = {
    **_GEMMA,
    "global_head_dim": 16,
    "hidden_size_per_layer_input": 0,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
        "full_attention": {"rope_type": "proportional", "rope_theta": 500.0, "partial_rotary_factor": 0.5},
    },
}

MODELS = {
    "llama": _LLAMA,
    "llama/biases-tied-gelu": {
        **_LLAMA,
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
        "hidden_act": "gelu",
    },
    "llama/llama3": {
        **_LLAMA,
        "rope_scaling": {"rope_type": "llama3", "low_freq_factor": 1.5, "high_freq_factor": 3.0, **_STRETCHED},
    },
    "llama/yarn": {**_LLAMA, "rope_scaling": {"rope_type": "yarn", "beta_fast": 3.0, **_STRETCHED}},
    "llama/linear": {**_LLAMA, "rope_scaling": {"rope_type": "linear", "factor": 3.0}},
    "qwen3/dynamic": {**_LLAMA, "max_position_embeddings": 16, "rope_scaling": {"rope_type": "dynamic", "factor": 8.0}},
    "mistral": {**_LLAMA, "sliding_window": 5},
    "qwen2": {**_LLAMA, **_WINDOWS, "max_window_layers": 1},
    "qwen3": {**_LLAMA, **_WINDOWS, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
    "mixtral": {**_LLAMA, "num_local_experts": 5, "sliding_window": 6},
    "starcoder2": {**_ATTENTION, "norm_epsilon": 0.02, "rope_theta": 300.0, "sliding_window": 5},
    "gpt2": {**_GPT2, "layer_norm_epsilon": 0.02},
    "gpt2/by-depth": {**_GPT2, "n_inner": 40, "scale_attn_by_inverse_layer_idx": True},
    "gpt2/unscaled": {**_GPT2, "scale_attn_weights": False, "activation_function": "relu"},
    "mamba": {**_MAMBA, "use_bias": True},
    "mamba/plain": {**_MAMBA, "state_size": 8},
    "falcon_mamba": {**_MAMBA, "mixer_rms_eps": 0.03},
    "mamba2": _MAMBA2,
    "mamba2/one-group": {**_MAMBA2, "n_groups": 1, "time_step_limit": (0.02, 0.07), "use_bias": True},
    "jamba": {
        **_ATTENTION,
        **_SSM,
        "num_hidden_layers": 4,
        "num_experts": 5,
        "mamba_dt_rank": 9,
        "use_mamba_kernels": False,
        "attn_layer_period": 3,
        "attn_layer_offset": 0,
    },
    "bamba": {**_ATTENTION, **_SSD, "num_attention_heads": 4, "attn_layer_indices": [1], "rope_theta": 300.0},
    "bamba/one-group": {**_ATTENTION, **_SSD, "num_attention_heads": 4, "attn_layer_indices": [2], "mamba_n_groups": 1},
    "granitemoehybrid": {**_GRANITE, "position_embedding_type": "rope", "rope_theta": 300.0},
    "granitemoehybrid/dense": {**_GRANITE, "num_local_experts": 0, "mamba_n_groups": 1},
    "nemotron_h": _NEMOTRON,
    "nemotron_h/latent": {**_NEMOTRON, "moe_latent_size": 16, "mlp_bias": True, "norm_topk_prob": False},
    "lfm2": {**_LFM2, "conv_bias": True, "block_multiple_of": 4, "block_ffn_dim_multiplier": 1.3},
    "lfm2_moe": {
        **_LFM2,
        "num_dense_layers": 1,
        "num_experts": 7,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 20,
        "routed_scaling_factor": 1.5,
    },
    "falcon_h1": _FALCON_H1,
    "zamba2": _ZAMBA2,
    "qwen3_moe": {**_LLAMA, **_WINDOWS, **_EXPERTS, "mlp_only_layers": [1]},
    "qwen3_next": {**_DELTA_EXPERTS, "partial_rotary_factor": 0.5, "attention_bias": True, "mlp_only_layers": [2]},
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": _DELTA_EXPERTS,
    "olmo_hybrid": _DELTA,
    "deepseek_v3": {
        **_LATENT,
        "q_lora_rank": 13,
        "first_k_dense_replace": 1,
        "attention_bias": True,
        "rope_scaling": {"rope_type": "yarn", "mscale": 0.8, "mscale_all_dim": 1.3, **_STRETCHED},
    },
    "kimi_linear": {**_LATENT, **_LINEAR, "linear_head_dim": 5, "linear_num_heads": 3},
    "ministral": {**_LLAMA, **_ALTERNATING},
    "gemma3_text": {
        **_GEMMA,
        "query_pre_attn_scalar": 7,
        "rope_theta": 500.0,
        "rope_local_base_freq": 300.0,
        "rope_scaling": {"rope_type": "linear", "factor": 3.0},
    },
    "gemma4_text": _GEMMA4,
    "gemma4_text/experts": {
        **_GEMMA4,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 20,
    },
}


def perturb(model):
    generator = torch.Generator().manual_seed(0)
    stored = ("correction_bias", "expert_bias", "layer_scalar")
    buffers = [buffer for name, buffer in model.named_buffers() if name.endswith(stored)]
    with torch.no_grad():
        for tensor in (*model.parameters(), *buffers):
            tensor.add_(0.15 * torch.randn(tensor.shape, generator=generator))
    return model.eval()


def build(name, **changes):
    torch.manual_seed(0)
    settings = json.loads(json.dumps({**MODELS[name], **changes}))
    config = transformers.AutoConfig.for_model(name.partition("/")[0], **settings)
    return perturb(transformers.AutoModelForCausalLM.from_config(config))


def logits_of(model, input_ids=INPUT_IDS):
    with torch.no_grad():
        output = model(input_ids)
    return getattr(output, "logits", output)


def pretrained(folder, **options):
    """transformers only warns of a tensor that it lacks or ignores."""
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **options
    )
    assert not any(loading.values()), loading
    return model


def assert_close(found, expected):
    assert (found - expected).abs().max() < TOLERANCE


def assert_loads_as(folder, expected):
    assert_close(logits_of(blockport.load(folder)), expected)


def weights_of(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype, name
        assert torch.equal(found[name].view(torch.uint8), tensor.view(torch.uint8)), name


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def edited(source, destination, *, without=(), tensors=None, **settings):
    """A copy with other keys and, through the function `tensors`, other weights."""
    shutil.copytree(source, destination)
    config = {name: value for name, value in config_of(source).items() if name not in without}
    (destination / "config.json").write_text(json.dumps({**config, **settings}))
    if tensors:
        (path,) = destination.glob("*.safetensors")
        save_file(tensors(load_file(path)), path, {"format": "pt"})
    return destination


def write_tokenizer(folder, size=VOCABULARY):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["<unk>", "<s>", *(f"w{index}" for index in range(2, size - 1)), "</s>"]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = "{% for turn in messages %}{{ turn.content }}{% endfor %}"
    tokenizer.save_pretrained(folder)
    return folder
