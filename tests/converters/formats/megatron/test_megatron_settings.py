"""A setting of Megatron-LM or Megatron-Bridge that changes the mathematics is carried, or refused by its name."""

import shutil

import pytest
import yaml

import blockport
from blockport import ConfigError
from blockport.converters.formats.reading import read_checkpoint
from support.checkpoints import TOLERANCE
from support.megatron import GPT, HYBRID, ITERATION, LEGACY, error_of, rewrite

REFUSED = {
    "mtp_num_layers": 1,
    "use_mup": True,
    "apply_residual_connection_post_layernorm": True,
    "experimental_attention_variant": "dsa",
    "position_embedding_type": "mrope",
    "softmax_type": "off-by-one",
    "window_size": (4, 4),
    "quick_geglu": True,
    "activation_func_clamp_value": 7.0,
    "glu_linear_offset": 1.0,
    "rotary_seq_len_interpolation_factor": 2,
    "qk_l2_norm": True,
    "spec": ["my.layers", "spec"],
    "yaml_cfg": "model.yaml",
    "add_bias_linear": True,
    "moe_router_score_function": "sqrtsoftplus",
    "moe_router_load_balancing_type": "quantile_balancing",
    "moe_expert_capacity_factor": 1.0,
    "moe_apply_probs_on_input": True,
    "moe_router_force_load_balancing": True,
    "moe_router_group_topk": 4,
    "moe_mlp_glu_interleave_size": 2,
    "num_layers": 10**9,
    "linear_attention_freq": [1],
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_the_model_cannot_follow_is_refused_by_name(name, options, tmp_path):
    run = shutil.copytree(options / "gdn-experts" / "torch", tmp_path / "run")
    rewrite(next(run.glob("*/*/*.pt")), **{name: REFUSED[name]})
    with pytest.raises(ConfigError, match=f": {name}: "):
        blockport.inspect(run)


@pytest.mark.parametrize(
    ("args", "refused"),
    [
        ({"hybrid_override_pattern": None, "hybrid_attention_ratio": 0.3, "hybrid_mlp_ratio": 0.3}, None),
        ({"hybrid_override_pattern": None, "hybrid_layer_pattern": "M|*-"}, None),
        ({"layernorm_epsilon": None, "norm_epsilon": 0.003}, None),
        ({"qk_layernorm": True, "use_rope_scaling": True}, None),
        ({"hybrid_layer_pattern": "M*-/*-"}, "hybrid_layer_pattern: it has '/'"),
        ({"hybrid_override_pattern": "MD-"}, "hybrid_override_pattern: it has 'D'"),
        ({"position_embedding_type": "rope", "rotary_interleaved": True}, "rotary_interleaved: "),
    ],
)
def test_the_spellings_of_a_hybrid(args, refused, tmp_path):
    rewrite(HYBRID.copy(tmp_path / "run") / ITERATION / "common.pt", **args)
    if refused:
        with pytest.raises(ConfigError, match=refused):
            blockport.inspect(tmp_path / "run")
    else:
        assert read_checkpoint(tmp_path / "run").config == read_checkpoint(HYBRID.checkpoint).config


def test_a_setting_that_the_tensors_contradict_is_refused(tmp_path):
    rewrite(LEGACY.copy(tmp_path / "run") / ITERATION / "mp_rank_00/model_optim_rng.pt", mamba_state_dim=1)
    with pytest.raises(blockport.CheckpointError, match=r"mixer\.(in_proj|conv1d)"):
        blockport.inspect(tmp_path / "run")


def test_a_few_args_cannot_describe_millions_of_tensors(tmp_path):
    sizes = {"num_attention_heads": 2**30, "num_query_groups": 2**30}
    rewrite(HYBRID.copy(tmp_path / "run") / ITERATION / "common.pt", **sizes)
    with pytest.raises(blockport.CheckpointError, match="far fewer"):
        blockport.inspect(tmp_path / "run")


def function(name):
    return {"_target_": name, "_call_": False}


def bridged(folder, nested=False, **changes):
    """Megatron-Bridge stores the same tensors, with a run config in the place of `args`."""
    iteration = GPT.copy(folder) / ITERATION
    index = iteration / ".metadata"
    index.write_bytes(index.read_bytes().replace(b"common_state/", b"unread_state/"))
    transformer = {
        "num_layers": 3,
        "hidden_size": 40,
        "ffn_hidden_size": 56,
        "kv_channels": 10,
        "num_moe_experts": None,
        "num_attention_heads": 8,
        "num_query_groups": 4,
        "add_bias_linear": True,
        "gated_linear_unit": False,
        "layernorm_epsilon": 0.003,
        "layernorm_zero_centered_gamma": True,
        "rotary_interleaved": True,
        "activation_func": function("torch._C._nn.gelu"),
    }
    model = {"position_embedding_type": "rope", "rotary_base": 300, "rotary_percent": 0.6, "seq_length": 33}
    model |= {"vocab_size": 95, "should_pad_vocab": True, "share_embeddings_and_output_weights": False}
    if nested:
        model["_target_"] = "megatron.bridge.models.gpt.gpt_builder.GPTModelConfig"
        model["_builder_"] = "megatron.bridge.models.gpt.gpt_builder.GPTModelBuilder"
        model["transformer"] = {"_target_": "megatron.bridge.models.TransformerConfig", **transformer}
    else:
        model |= {"_target_": "megatron.bridge.models.gpt_provider.GPTModelProvider", **transformer}
        model["transformer_layer_spec"] = function("megatron.bridge.models.gpt_provider.default_layer_spec")
    (iteration / "run_config.yaml").write_text(yaml.safe_dump({"model": model | changes}))
    (iteration / "train_state.pt").touch()
    return folder


@pytest.mark.parametrize("nested", [False, True])
def test_a_run_config_of_bridge_gives_the_same_logits(nested, tmp_path):
    assert error_of(bridged(tmp_path / "run", nested), GPT.expected) < TOLERANCE


@pytest.mark.parametrize(
    ("changes", "kind", "factor"),
    [
        ({"rope_scaling": True, "rope_scaling_factor": 32.0}, "llama3", 32),
        ({"_target_": "megatron.bridge.models.llama.Llama32ModelProvider1B", "scale_factor": 16.0}, "llama3", 16),
        ({"seq_len_interpolation_factor": 2.0}, "linear", 2),
    ],
)
def test_bridge_passes_on_the_rotary_scaling(changes, kind, factor, tmp_path):
    rotary = read_checkpoint(bridged(tmp_path / "run", **changes)).config.blocks["attention"].mixer.rotary
    assert (rotary.type, rotary.scale_factor) == (kind, factor)


@pytest.mark.parametrize(
    "changes",
    [
        {"_target_": "megatron.bridge.models.gemma.gemma_provider.GemmaModelProvider"},
        {"_target_": "mine.GPTModelProvider"},
        {"transformer_layer_spec": function("megatron.bridge.models.olmoe.olmoe_provider.olmoe_layer_spec")},
        {"activation_func": function("megatron.core.activations.quick_gelu")},
        {"activation_func": None},
    ],
)
def test_code_that_bridge_names_must_be_known(changes, tmp_path):
    with pytest.raises(ConfigError, match=rf"run_config\.yaml: {next(iter(changes))}: "):
        blockport.inspect(bridged(tmp_path / "run", **changes))
