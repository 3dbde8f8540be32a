"""Gemma 3 and 4 have spellings and options beyond their round trips."""

import pytest

import blockport
from blockport.converters.formats.reading import read_checkpoint
from blockport.converters.parity import against_transformers
from support.hub_models import (
    assert_close,
    assert_loads_as,
    assert_same_bits,
    build,
    config_of,
    edited,
    logits_of,
    pretrained,
    weights_of,
)

LINEAR = {"rope_type": "linear", "rope_theta": 9.0, "factor": 2.0}


@pytest.mark.parametrize("name", ["gemma3_text", "gemma4_text/experts"])
def test_transformers_agrees_a_layer_at_a_time(name, saved, monkeypatch):
    monkeypatch.setattr(against_transformers, "WHOLE_MODEL_BYTES", 0)
    check = blockport.verify(saved(name).folder).checks["independent"]
    assert check.status == "passed", check.detail


@pytest.mark.parametrize(
    ("name", "changes"), [("gemma3_text", {"rope_scaling": None}), ("gemma4_text/experts", {})], ids=["3", "4"]
)
def test_to_fast_llm_and_back(name, changes, tmp_path):
    model = build(name, **changes)
    model.save_pretrained(tmp_path / "source")
    blockport.convert(tmp_path / "source", tmp_path / "fast", to="fast-llm")
    blockport.convert(tmp_path / "fast", tmp_path / "back", to="hf")
    assert_close(logits_of(pretrained(tmp_path / "back")), logits_of(model))
    assert_same_bits(weights_of(tmp_path / "back"), weights_of(tmp_path / "source"))


@pytest.mark.parametrize(
    ("name", "without", "keys"),
    [
        ("gemma3_text", ["rope_parameters", "layer_types"], {"sliding_window_pattern": 2, "rope_theta": 70.0}),
        ("gemma3_text", ["query_pre_attn_scalar", "hidden_activation", "tie_word_embeddings"], {}),
        ("gemma4_text", ["rope_parameters", "per_layer_config", "layer_types"], {"global_head_dim": 16}),
        ("gemma4_text", [], {"layer_types": ["sliding_attention"] * 3, "global_head_dim": 99}),
    ],
)
def test_older_and_absent_keys_are_read_as_transformers_reads_them(name, without, keys, saved, tmp_path):
    folder = edited(saved(name).folder, tmp_path / "model", without=without, **keys)
    assert_loads_as(folder, logits_of(pretrained(folder)))


def test_gemma4_has_the_block_names_that_fast_llms_exporter_needs(saved):
    config = read_checkpoint(saved("gemma4_text/experts").folder).config
    assert list(config.layout) == ["sliding_attention", "sliding_attention", "full_attention"]


def test_the_number_of_rotating_pairs_is_rounded_down(saved, tmp_path):
    sections = config_of(saved("gemma4_text").folder)["rope_parameters"]
    sections["full_attention"]["partial_rotary_factor"] = 0.23
    folder = edited(saved("gemma4_text").folder, tmp_path / "model", rope_parameters=sections)
    blockport.convert(folder, tmp_path / "out", to="hf:gemma4_text")
    assert_loads_as(tmp_path / "out", logits_of(pretrained(folder)))


def test_scales_that_gemma_fixes_are_folded(saved, tmp_path):
    blockport.convert(saved("gemma3_text").folder, tmp_path / "native", to="blockport")
    config = config_of(tmp_path / "native")
    config["embeddings"]["embedding_scale"] = 3.0
    config["blocks"]["sliding"]["mixer"]["softmax_scale"] = 0.3
    changed = edited(tmp_path / "native", tmp_path / "changed", **config)
    blockport.convert(changed, tmp_path / "out", to="hf:gemma3_text")
    assert_close(logits_of(pretrained(tmp_path / "out")), logits_of(blockport.load(changed)))


@pytest.mark.parametrize(
    ("name", "keys", "named"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}, "causal"),
        ("gemma3_text", {"rope_parameters": {"sliding_attention": LINEAR}}, "only the full layers"),
        ("gemma3_text", {"rope_parameters": LINEAR}, "a section for each kind"),
        ("gemma3_text", {"rope_local_base_freq": 7.0}, "contradicts"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "causal"),
        ("gemma4_text", {"hidden_size_per_layer_input": 8}, "embeddings for each layer"),
        ("gemma4_text", {"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        ("gemma4_text", {"per_layer_config": {"0": {"head_dim": 16}}}, "per_layer_config"),
        ("gemma4_text", {"rope_parameters": {"full_attention": LINEAR}}, "scaled rotary"),
        ("gemma4_text", {"enable_moe_block": True}, "moe_intermediate_size"),
    ],
)
def test_a_key_that_asks_for_another_model_is_refused(name, keys, named, saved, tmp_path):
    with pytest.raises(blockport.ConfigError, match=named):
        read_checkpoint(edited(saved(name).folder, tmp_path / "model", **keys))
