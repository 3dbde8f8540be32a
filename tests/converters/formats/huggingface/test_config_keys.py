"""Published configs hold keys that transformers ignores or reads in its own way, and keys that no layer uses."""

import pytest

import blockport
from blockport.converters.formats.reading import read_checkpoint
from support.hub_models import (
    INPUT_IDS,
    assert_close,
    assert_loads_as,
    build,
    config_of,
    edited,
    logits_of,
    pretrained,
)


def round_trip(source, tmp_path, *, through="blockport", to="hf"):
    report = blockport.convert(source, tmp_path / "between", to=through)
    blockport.convert(tmp_path / "between", tmp_path / "back", to=to)
    assert_close(logits_of(pretrained(tmp_path / "back")), logits_of(pretrained(source)))
    return report, config_of(tmp_path / "back")


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("qwen2", {"use_sliding_window": False, "sliding_window": 7, "max_window_layers": 2}),
        ("qwen3_moe", {"use_sliding_window": False, "sliding_window": 7}),
        ("falcon_mamba", {"expand": 16, "intermediate_size": 96}),
        ("jamba", {"num_experts": 1, "num_experts_per_tok": 2, "expert_layer_period": 3, "expert_layer_offset": 2}),
        ("jamba", {"attn_layer_period": 8, "attn_layer_offset": 2}),
        ("gemma3_text", {"layer_types": ["full_attention"] * 3, "sliding_window": 7}),
        ("deepseek_v3", {"first_k_dense_replace": 7}),
        ("qwen3_moe", {"decoder_sparse_step": 2, "mlp_only_layers": [0, 9]}),
        ("qwen3_moe", {"decoder_sparse_step": 1, "mlp_only_layers": [2, 0]}),
        ("llama", {"layer_types": ["full_attention"] * 3}),
    ],
)
def test_keys_that_decide_nothing_come_back(name, keys, tmp_path):
    build(name, **{key: value for key, value in keys.items() if key != "expand"}).save_pretrained(tmp_path / "saved")
    _, config = round_trip(edited(tmp_path / "saved", tmp_path / "source", **keys), tmp_path)
    assert {key: config.get(key) for key in keys} == keys


def test_an_alias_comes_back_beside_the_usual_name(saved, tmp_path):
    count = config_of(saved("mixtral").folder)["num_local_experts"]
    source = edited(saved("mixtral").folder, tmp_path / "source", without=["num_local_experts"], num_experts=count)
    _, config = round_trip(source, tmp_path)
    assert config["num_experts"] == config["num_local_experts"] == count


def test_an_ignored_list_of_layers_is_dropped_once_the_layers_have_changed(saved, tmp_path):
    source = edited(saved("llama").folder, tmp_path / "source", layer_types=["full_attention"] * 3)
    blockport.edit(source, tmp_path / "out", to="hf", drop_blocks=[1], check=False)
    assert "layer_types" not in config_of(tmp_path / "out")


def test_a_carried_key_never_overrules_a_model_that_has_changed(saved, tmp_path):
    off = {"use_sliding_window": False, "sliding_window": 7}
    source = edited(saved("qwen2").folder, tmp_path / "source", without=["layer_types"], **off)
    blockport.convert(source, tmp_path / "native", to="blockport")
    blocks = config_of(tmp_path / "native")["blocks"]
    blocks["attention"]["mixer"]["window_size"] = 3
    changed = edited(tmp_path / "native", tmp_path / "changed", blocks=blocks)
    blockport.convert(changed, tmp_path / "out", to="hf:qwen2")
    assert_close(logits_of(pretrained(tmp_path / "out")), logits_of(blockport.load(changed)))


@pytest.mark.parametrize("to", ["hf", "hf:mistral"])
def test_a_rotary_key_that_only_vllm_obeys_is_carried_with_a_warning(to, saved, tmp_path):
    yarn = saved("llama/yarn")
    nested = {**config_of(yarn.folder)["rope_parameters"], "attn_factor": 0.878}
    source = edited(yarn.folder, tmp_path / "source", rope_parameters=nested)
    assert_loads_as(source, yarn.logits)
    report, config = round_trip(source, tmp_path, through="fast-llm", to=to)
    assert any("attn_factor" in warning and "vLLM obeys" in warning for warning in report.warnings)
    assert config["rope_scaling"]["attn_factor"] == 0.878


def test_dynamic_scaling_follows_the_length_with_a_cache_too(saved):
    """The model's original context is 16 tokens, which the cached steps pass."""
    source = saved("qwen3/dynamic")
    ours, theirs, prompt = blockport.load(source.folder), pretrained(source.folder), INPUT_IDS[:1, :12]
    assert_close(logits_of(ours, prompt), logits_of(theirs, prompt))
    expected = theirs.generate(prompt, max_new_tokens=16, do_sample=False)[0]
    assert list(ours.generate(prompt.tolist(), max_new_tokens=16)[0])[-16:] == expected[-16:].tolist()


def test_dynamic_scaling_keeps_its_length_and_is_refused_where_it_is_lacking(saved, tmp_path):
    source = saved("qwen3/dynamic")
    report = blockport.convert(source.folder, tmp_path / "out", to="hf", context_length=64, verify=True)
    assert report.evidence == "independent"
    assert any("max_position_embeddings stays 16" in warning for warning in report.warnings)
    with pytest.raises(blockport.UnsupportedTargetError, match="dynamic"):
        blockport.convert(source.folder, tmp_path / "fast", to="fast-llm")


def test_a_step_limit_beyond_float32_is_no_limit(saved, tmp_path):
    source = saved("nemotron_h")
    folder = edited(source.folder, tmp_path / "source", time_step_limit=[0, 1e308])
    assert read_checkpoint(folder).config.blocks["mamba"].mixer.max_step_size is None
    assert_loads_as(folder, source.logits)


def test_a_mistral_with_layer_types_is_a_ministral(saved, tmp_path):
    names = {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    source = edited(saved("ministral").folder, tmp_path / "source", **names)
    assert_loads_as(source, saved("ministral").logits)
    assert round_trip(source, tmp_path, through="fast-llm")[1]["model_type"] == "ministral"


@pytest.mark.parametrize("model_type", ["apriel", "llama"])
def test_heads_that_do_not_divide_the_width_never_become_a_llama(model_type, tmp_path):
    model = build("mistral", num_attention_heads=10, sliding_window=None)
    model.save_pretrained(tmp_path / "saved")
    source = edited(tmp_path / "saved", tmp_path / "source", without=["sliding_window"], model_type=model_type)
    blockport.convert(source, tmp_path / "out", to="hf")
    assert config_of(tmp_path / "out")["model_type"] == "mistral"
    assert_close(logits_of(pretrained(tmp_path / "out")), logits_of(model))
