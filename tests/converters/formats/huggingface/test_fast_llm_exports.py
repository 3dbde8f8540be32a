"""The folders that Fast-LLM itself exported, and the Apriel types as targets."""

import json
import shutil

import pytest
import torch
import yaml
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import blockport
from blockport.converters.formats.huggingface.families import READABLE
from blockport.converters.formats.reading import read_checkpoint
from support.checkpoints import EXAMPLE, EXAMPLE_LOGITS, fixture, fixtures
from support.hub_models import assert_close, assert_same_bits, config_of, edited, logits_of, pretrained, weights_of

EXPORTS = fixtures(*READABLE)
STARCODER2 = "legacy/hf_starcoder2"


def assert_recorded(folder, expected):
    recorded, model = load_file(expected), blockport.load(folder)
    assert_close(logits_of(model, recorded["input_ids"]), recorded["logits"])
    if "logits_1" in recorded:
        assert_close(logits_of(model.all_heads, recorded["input_ids"])[:, :, 1], recorded["logits_1"])


def with_metadata(source, destination, change):
    """A copy whose embedded metadata `change` has edited, or removed by returning None."""
    shutil.copytree(source, destination)
    weights, index = destination / "model_0.safetensors", destination / "model.safetensors.index.json"
    with safe_open(weights, "pt") as file:
        header = file.metadata()
    metadata = change(yaml.safe_load(header.pop("fast_llm_metadata")))
    header |= {"fast_llm_metadata": yaml.safe_dump(metadata)} if metadata else {}
    save_file(load_file(source / weights.name), weights, header)
    index.write_text(json.dumps({"weight_map": json.loads(index.read_text())["weight_map"]}))
    return destination


@pytest.mark.parametrize("export", EXPORTS, ids=str)
def test_recorded_logits_before_and_after_an_export(export, tmp_path):
    assert_recorded(export.checkpoint, export.expected)
    blockport.convert(export.checkpoint, tmp_path / "hf", to="hf")
    assert_recorded(tmp_path / "hf", export.expected)


@pytest.mark.parametrize("export", EXPORTS, ids=str)
def test_the_config_alone_is_enough_unless_the_export_lost_a_setting(export, tmp_path):
    bare = with_metadata(export.checkpoint, tmp_path / "bare", lambda _: None)
    if export.name.endswith("v03-apriel-m2d"):
        assert "activation" in blockport.inspect(bare).warnings[0]
        assert "restored" in blockport.inspect(export.checkpoint).notes[0]
    else:
        assert_recorded(bare, export.expected)


@pytest.mark.parametrize("export", fixtures("apriel2_text", "apriel_hybrid_ssm"), ids=str)
def test_apriel_round_trip(export, tmp_path):
    blockport.convert(export.checkpoint, tmp_path / "native", to="blockport")
    report = blockport.convert(tmp_path / "native", tmp_path / "back", to=f"hf:{export.about['format']}")
    assert_recorded(tmp_path / "back", export.expected)
    assert config_of(tmp_path / "back")["auto_map"] == config_of(export.checkpoint)["auto_map"]
    assert any("--modeling-files" in warning for warning in report.warnings)
    expected = weights_of(export.checkpoint)
    if "v03" in export.name:  # That version filed the tensors of its SSM layer where its own code does not look.
        expected = {name.replace("1.self_attn", "1.mixer"): tensor for name, tensor in expected.items()}
    assert_same_bits(weights_of(tmp_path / "back"), expected)


def test_apriel_h_is_read_as_the_type_that_fast_llm_exports(tmp_path):
    """Older modelling code has the rows of `dt_in_proj` at the end of `in_proj`."""

    def fuse(tensors):
        for name in [name for name in tensors if "dt_in_proj" in name]:
            fused = name.replace("dt_in_proj", "in_proj")
            tensors[fused] = torch.cat([tensors[fused], tensors.pop(name)])
        return tensors

    blockport.convert(EXAMPLE, tmp_path / "export", to="hf:apriel_hybrid_ssm")
    for name, tensors in {"split": None, "fused": fuse}.items():
        source = edited(tmp_path / "export", tmp_path / name, model_type="apriel_h", tensors=tensors)
        report = blockport.convert(source, tmp_path / f"{name}-out", to="fast-llm")
        assert any("not checked against the model's own code" in warning for warning in report.warnings)
        assert_recorded(tmp_path / f"{name}-out", EXAMPLE_LOGITS)


def lose_settings(metadata):
    model = metadata["config"]["base_model"]
    model["transformer"] |= {"window_size": 4, "attention_softmax_scale_power": 0.3}
    model["transformer"]["normalization"]["zero_centered"] = True
    model["logits_scale_factor"] = 0.4
    return metadata


def test_dropped_settings_are_restored_and_reach_transformers(tmp_path):
    source = with_metadata(fixture(STARCODER2).checkpoint, tmp_path / "source", lose_settings)
    checkpoint = read_checkpoint(source)
    assert checkpoint.config.head.logits_scale_factor == 0.4
    assert not checkpoint.stock
    report = blockport.convert(source, tmp_path / "hf", to="hf")
    assert all(name in report.notes[0] for name in ("restored", "window_size", "logits_scale_factor", "zero_centered"))
    assert config_of(tmp_path / "hf")["sliding_window"] == 4
    ids = load_file(fixture(STARCODER2).expected)["input_ids"]
    assert_close(logits_of(pretrained(tmp_path / "hf"), ids), logits_of(blockport.load(source), ids))


def test_a_config_edited_after_the_export_is_obeyed(tmp_path):
    checkpoint = read_checkpoint(edited(fixture(STARCODER2).checkpoint, tmp_path / "model", rope_theta=900.0))
    assert checkpoint.config.blocks["attention"].mixer.rotary.theta == 900
    assert "rope_theta changed after the export" in checkpoint.log.warnings[0]


def test_metadata_repairs_a_config_that_cannot_be_read(tmp_path):
    export = fixture("current/hf-v03-apriel-m2d")
    lacking = edited(export.checkpoint, tmp_path / "model", without=["hybrid_block_layout"])
    assert_recorded(lacking, export.expected)
    with pytest.raises(blockport.ConfigError, match="hybrid_block_layout"):
        blockport.inspect(with_metadata(lacking, tmp_path / "bare", lambda _: None))


def test_unreadable_metadata_is_a_warning(tmp_path):
    source = with_metadata(fixture(STARCODER2).checkpoint, tmp_path / "source", lambda _: {"config": 3})
    assert "cannot be read" in blockport.inspect(source).warnings[0]
    assert_recorded(source, fixture(STARCODER2).expected)


def test_an_unknown_key_of_an_apriel2_block_is_refused(tmp_path):
    bare = with_metadata(fixture("current/hf-apriel2-stochastic").checkpoint, tmp_path / "bare", lambda _: None)
    decoder = config_of(bare)["decoder"]
    decoder["block"]["mixer"]["mixers"]["attn"]["softcap"] = 3
    with pytest.raises(blockport.ConfigError, match=r"decoder\.block\.mixer\.mixers\.attn\.softcap"):
        blockport.inspect(edited(bare, tmp_path / "model", decoder=decoder))


def test_modelling_files_are_carried_and_never_run(tmp_path):
    names = ("configuration_apriel2.py", "modeling_apriel2.py")
    for name in names:
        (tmp_path / name).write_text("raise SystemExit('this was run')\n")
    blockport.convert(EXAMPLE, tmp_path / "first", to="hf:apriel2_text", modeling_files=tmp_path)
    blockport.convert(tmp_path / "first", tmp_path / "fast", to="fast-llm")
    report = blockport.convert(tmp_path / "fast", tmp_path / "second", to="hf:apriel2_text")
    assert sorted(report.side_files) == list(names)
    assert not any("--modeling-files" in warning for warning in report.warnings)
    assert_recorded(tmp_path / "second", EXAMPLE_LOGITS)
    with pytest.raises(blockport.UsageError, match="modeling_"):
        blockport.convert(EXAMPLE, tmp_path / "third", to="hf:apriel2_text", modeling_files=EXAMPLE)
