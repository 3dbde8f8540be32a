"""The Qwen hybrids, OLMo Hybrid, Kimi Linear and DeepSeek-V3 have spellings and options beyond their round trips."""

import pytest
import torch
import transformers

import blockport
from blockport.converters.formats.reading import read_checkpoint
from blockport.converters.parity import against_transformers
from support.hub_models import (
    MODELS,
    assert_close,
    assert_loads_as,
    assert_same_bits,
    build,
    config_of,
    edited,
    logits_of,
    perturb,
    pretrained,
    weights_of,
)

KIMI_AS_PUBLISHED = {
    "linear_attn_config": {
        "full_attn_layers": [2],
        "kda_layers": [1, 3],
        "head_dim": 5,
        "num_heads": 3,
        "short_conv_kernel_size": 3,
    },
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "mla_use_nope": True,
    "moe_router_activation_func": "sigmoid",
}


def assert_round_trip(source, expected, tmp_path):
    blockport.convert(source, tmp_path / "native", to="blockport")
    assert_loads_as(tmp_path / "native", expected)
    blockport.convert(tmp_path / "native", tmp_path / "back", to="hf")
    assert_close(logits_of(pretrained(tmp_path / "back")), expected)
    assert_same_bits(weights_of(tmp_path / "back"), weights_of(source))
    return config_of(tmp_path / "back")


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("olmo_hybrid", {"rope_theta": None, "linear_allow_neg_eigval": False, "linear_value_head_dim": None}),
        ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "rope_scaling": None}),
        ("deepseek_v3", {"n_shared_experts": 0, "num_local_experts": 18}),
    ],
)
@pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")
def test_options_that_are_on_by_default_stay_off(name, changes, tmp_path):
    model = build(name, **changes)
    model.save_pretrained(tmp_path / "source")
    assert_round_trip(tmp_path / "source", logits_of(model), tmp_path)


@pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")
def test_the_empty_tensors_of_an_absent_shared_expert_are_cast_and_verified(tmp_path, monkeypatch):
    monkeypatch.setattr(against_transformers, "WHOLE_MODEL_BYTES", 0)
    build("kimi_linear", n_shared_experts=0).save_pretrained(tmp_path / "source")
    report = blockport.convert(tmp_path / "source", tmp_path / "out", to="hf", dtype="bfloat16", verify=True)
    assert report.evidence == "independent"
    assert weights_of(tmp_path / "out").keys() == weights_of(tmp_path / "source").keys()


def test_kimi_linear_keeps_its_published_keys_and_names(saved, tmp_path):
    def rename(tensors):
        return {name.replace("layers.0.block_sparse_moe", "layers.0.mlp"): each for name, each in tensors.items()}

    source = saved("kimi_linear")
    flat = ["layer_types", "mlp_layer_types", "linear_head_dim", "linear_num_heads", "linear_conv_kernel_dim"]
    folder = edited(source.folder, tmp_path / "source", without=flat, tensors=rename, **KIMI_AS_PUBLISHED)
    assert assert_round_trip(folder, source.logits, tmp_path).items() >= KIMI_AS_PUBLISHED.items()


def test_olmo_hybrid_cuts_its_convolution_where_the_parts_end(saved, tmp_path):
    """transformers saves it in thirds, but other programs take the three tensors for what their names say."""
    source = saved("olmo_hybrid")
    source.model.save_pretrained(tmp_path / "whole", save_original_format=False)
    model = blockport.load(tmp_path / "whole")
    rebuilt = model.config.get_layer()
    rebuilt.load_state_dict(model.state_dict())
    blockport.save(rebuilt, tmp_path / "out", to="hf:olmo_hybrid")
    tensors = weights_of(tmp_path / "out")
    assert [len(tensors[f"model.layers.0.linear_attn.{part}_conv1d.weight"]) for part in "qkv"] == [21, 21, 30]
    assert_round_trip(tmp_path / "out", source.logits, tmp_path)


def test_ordinary_norms_are_centred_for_a_type_that_stores_them_so(saved, tmp_path):
    source = saved("qwen3_5_text")
    model = blockport.load(source.folder)
    config = model.config.model_dump()
    config["head"]["normalization"]["zero_centered"] = False
    config["blocks"]["gdn"]["mixer"]["normalization"]["zero_centered"] = True
    other = blockport.ModelConfig.parse(config).get_layer().eval()
    other.load_state_dict(model.state_dict())
    report = blockport.save(other, tmp_path / "out", to="hf:qwen3_next")
    assert any("not zero-centred" in note for note in report.notes)
    assert_close(logits_of(pretrained(tmp_path / "out")), logits_of(other))


def test_a_text_model_that_transformers_took_from_a_qwen3_5_converts(tmp_path):
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "num_position_embeddings": 4}
    config = transformers.Qwen3_5Config(text_config=MODELS["qwen3_5_text"], vision_config=vision)
    perturb(transformers.Qwen3_5ForConditionalGeneration(config)).save_pretrained(tmp_path / "both")
    with pytest.raises(blockport.CheckpointError, match="--text-only"):
        blockport.inspect(tmp_path / "both")
    text = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "both")
    text.save_pretrained(tmp_path / "text")
    assert_round_trip(tmp_path / "text", logits_of(text), tmp_path)


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("qwen3_next", ["mtp.fc.weight"]),
        ("deepseek_v3", ["model.layers.3.eh_proj.weight", "model.layers.3.input_layernorm.weight"]),
    ],
)
def test_extra_prediction_heads_are_left_out_by_name(name, extra, saved, tmp_path):
    source = saved(name)
    folder = edited(source.folder, tmp_path / "source", tensors=lambda all_: all_ | {n: torch.ones(4) for n in extra})
    report = blockport.convert(folder, tmp_path / "out", to="blockport", verify=True)
    assert {item.name for item in report.dropped} == set(extra)
    assert any("extra prediction heads" in warning for warning in report.warnings)
    assert report.evidence == "independent"


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("nemotron_h", "num_nextn_predict_layers"),
        ("deepseek_v3", "num_nextn_predict_layers"),
        ("deepseek_v3", "num_mtp_layers"),
        ("qwen3_next", "mtp_num_hidden_layers"),
    ],
)
def test_an_output_promises_no_extra_prediction_heads(name, key, saved, tmp_path):
    source = edited(saved(name).folder, tmp_path / "source", **{key: 2})
    blockport.convert(source, tmp_path / "native", to="blockport")
    blockport.convert(tmp_path / "native", tmp_path / "back", to="hf")
    assert getattr(transformers.AutoConfig.from_pretrained(tmp_path / "back"), key) == 0
    changes = blockport.convert(source, tmp_path / "direct", to="hf", dry_run=True).config_changes
    assert [(each.old, each.new) for each in changes if each.source == key] == [(2, 0)]


@pytest.mark.parametrize(
    ("name", "settings", "named"),
    [
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("deepseek_v3", {"head_dim": 16}, "head_dim"),
        ("kimi_linear", {"mla_use_nope": False}, "mla_use_nope"),
        ("kimi_linear", {"linear_attn_config": {"gate_lower_bound": -5.0}}, "gate_lower_bound"),
    ],
)
def test_a_key_that_asks_for_another_model_is_refused(name, settings, named, saved, tmp_path):
    with pytest.raises(blockport.ConfigError, match=named):
        read_checkpoint(edited(saved(name).folder, tmp_path / "model", **settings))


def test_qwen3_moe_goes_to_fast_llm_and_back(saved, tmp_path):
    source = saved("qwen3_moe")
    blockport.convert(source.folder, tmp_path / "fast", to="fast-llm")
    blockport.convert(tmp_path / "fast", tmp_path / "back", to="hf")
    assert_close(logits_of(pretrained(tmp_path / "back")), source.logits)
    assert_same_bits(weights_of(tmp_path / "back"), weights_of(source.folder))


@pytest.mark.parametrize(
    ("name", "lacking"),
    [("qwen3_5_moe_text", "output_gate_layer"), ("olmo_hybrid", "negative_eigenvalues"), ("kimi_linear", "latent")],
)
def test_fast_llm_refuses_the_options_that_it_lacks(name, lacking, saved, tmp_path):
    with pytest.raises(blockport.UnsupportedTargetError, match=lacking):
        blockport.convert(saved(name).folder, tmp_path / "out", to="fast-llm")
