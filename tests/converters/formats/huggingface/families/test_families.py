"""Every stock type against transformers, in both directions."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import save_file
from transformers import MixtralConfig, MixtralForCausalLM, Qwen2Config, Qwen2ForCausalLM

import blockport
from blockport.converters.formats import registry
from blockport.converters.formats.huggingface.families import STOCK, WRITABLE, vision
from blockport.converters.formats.reading import read_checkpoint
from support.checkpoints import TOLERANCE
from support.hub_models import (
    INPUT_IDS,
    MODELS,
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


def test_every_writable_type_is_a_target_and_every_stock_type_is_tested():
    assert [target.removeprefix("hf:") for target in registry.targets() if target.startswith("hf:")] == [
        *WRITABLE,
        *vision.WRITABLE,
    ]
    assert {name.partition("/")[0] for name in MODELS} == set(STOCK)


@pytest.mark.parametrize("name", MODELS)
def test_import_export_and_round_trip(name, saved, tmp_path):
    source = saved(name)
    blockport.convert(source.folder, tmp_path / "native", to="blockport")
    assert_loads_as(tmp_path / "native", source.logits)
    assert read_checkpoint(source.folder).stock
    assert not read_checkpoint(tmp_path / "native").stock

    report = blockport.convert(tmp_path / "native", tmp_path / "back", to="hf")
    assert config_of(tmp_path / "back")["model_type"] == name.partition("/")[0]
    assert_close(logits_of(pretrained(tmp_path / "back")), source.logits)
    assert_same_bits(weights_of(tmp_path / "back"), weights_of(source.folder))
    grouped = name in ("mamba2", "bamba", "granitemoehybrid")
    assert any("several groups" in warning for warning in report.warnings) == grouped
    json.loads((tmp_path / "back" / "config.json").read_text(), parse_constant=pytest.fail)


@pytest.mark.parametrize(
    "name", ["mixtral", "jamba", "granitemoehybrid", "nemotron_h", "lfm2_moe", "qwen3_next", "deepseek_v3"]
)
def test_stacked_experts_are_read_and_written_apart(name, saved, tmp_path):
    source = saved(name)
    source.model.save_pretrained(tmp_path / "stacked", save_original_format=False)
    assert weights_of(tmp_path / "stacked").keys() != weights_of(source.folder).keys()
    blockport.convert(tmp_path / "stacked", tmp_path / "out", to="hf")
    assert_same_bits(weights_of(tmp_path / "out"), weights_of(source.folder))


@pytest.mark.parametrize(
    ("name", "absent"),
    [
        ("llama", ["rope_parameters", "rms_norm_eps", "hidden_act", "tie_word_embeddings"]),
        ("mixtral", ["rope_parameters", "rms_norm_eps", "sliding_window", "num_experts_per_tok"]),
        ("qwen2", ["layer_types"]),
        ("starcoder2", ["tie_word_embeddings", "use_bias", "norm_epsilon", "hidden_act", "num_key_value_heads"]),
        ("gpt2", ["tie_word_embeddings", "n_inner", "activation_function", "layer_norm_epsilon"]),
        ("falcon_mamba", ["tie_word_embeddings", "mixer_rms_eps", "intermediate_size"]),
        ("granitemoehybrid", ["attention_multiplier", "rms_norm_eps", "position_embedding_type", "mamba_d_head"]),
        ("bamba", ["rope_parameters", "partial_rotary_factor", "rms_norm_eps", "time_step_limit"]),
    ],
)
def test_absent_keys_take_the_defaults_of_their_type(name, absent, saved, tmp_path):
    folder = edited(saved(name).folder, tmp_path / "model", without=absent)
    assert_loads_as(folder, logits_of(pretrained(folder)))


def test_nulls_and_zeros_that_transformers_takes_for_absent(saved, tmp_path):
    source = saved("llama/yarn").folder
    nested = {**config_of(source)["rope_parameters"], "beta_fast": 0, "beta_slow": 0}
    folder = edited(source, tmp_path / "model", rope_theta=None, rope_parameters=nested)
    assert_loads_as(folder, logits_of(pretrained(folder)))


def test_an_absent_window_is_not_a_null_one(saved, tmp_path):
    absent = edited(saved("mistral").folder, tmp_path / "absent", without=["sliding_window"])
    null = edited(saved("mistral").folder, tmp_path / "null", sliding_window=None)
    assert [read_checkpoint(each).config.blocks["attention"].mixer.window_size for each in (absent, null)] == [
        4096,
        None,
    ]


def test_exact_and_tanh_gelu_stay_apart(saved, tmp_path):
    exact = saved("llama/biases-tied-gelu")
    tanh = edited(exact.folder, tmp_path / "tanh", hidden_act="gelu_pytorch_tanh")
    assert (logits_of(blockport.load(tanh)) - exact.logits).abs().max() > TOLERANCE
    with pytest.raises(blockport.UnsupportedTargetError, match="gelu_exact"):
        blockport.convert(exact.folder, tmp_path / "out", to="fast-llm")


def test_a_wrong_mapping_would_be_seen(saved, tmp_path):
    def swap(tensors):
        gate, up = (f"model.layers.1.mlp.{name}_proj.weight" for name in ("gate", "up"))
        return {**tensors, gate: tensors[up], up: tensors[gate]}

    folder = edited(saved("llama").folder, tmp_path / "model", tensors=swap)
    assert (logits_of(blockport.load(folder)) - saved("llama").logits).abs().max() > 0.1


def test_a_small_step_size_is_not_floored(tmp_path):
    model = build("nemotron_h", time_step_min=0.05)
    model.model.layers[0].mixer.dt_bias.data.fill_(-10)
    model.save_pretrained(tmp_path)
    assert_loads_as(tmp_path, logits_of(model))


@pytest.mark.slow
def test_verifying_with_transformers_4(saved, with_transformers, tmp_path):
    environment = with_transformers(4)
    for name in ("jamba", "bamba"):
        shutil.copytree(saved(name).folder, tmp_path / "in" / name)
    config = tmp_path / "in" / "jamba" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"use_mamba_kernels": True}))  # The default.
    command = ["-m", "blockport", "batch", "in", "out", "--to", "hf", "--verify", "--jobs", "1", "--json"]

    done = subprocess.run([sys.executable, *command], cwd=tmp_path, env=environment, capture_output=True)

    items = {item["path"]: item for item in json.loads(done.stdout)["items"]}
    assert items["jamba"]["verified"], items["jamba"]["error"]
    assert "version 5, which is the reference" in items["bamba"]["error"]  # It has two groups.


@pytest.mark.slow
def test_exports_in_transformers_4(saved, with_transformers, tmp_path):
    """Version 4 also saves each model again, which gives folders in its spelling to import."""
    environment = with_transformers(4)
    left_out = ("nemotron_h", "lfm2_moe", "zamba2", "qwen3_5", "olmo_hybrid", "kimi_linear", "gemma4")
    names = [name for name in MODELS if not name.startswith(left_out)]
    warned = {}
    for name in names:
        report = blockport.convert(saved(name).folder, folder := tmp_path / name.replace("/", "-"), to="hf")
        warned[folder.name] = any("4.57" in warning for warning in report.warnings)
        save_file({"input_ids": INPUT_IDS, "logits": saved(name).logits}, tmp_path / f"{folder.name}.safetensors")
    command = [sys.executable, Path(__file__).with_name("run_transformers_4.py"), tmp_path]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    errors = json.loads(done.stdout.splitlines()[-1])
    assert {name: error >= TOLERANCE for name, error in errors.items()} == warned
    for name in names:
        assert_loads_as(tmp_path / f"{name.replace('/', '-')}.saved", saved(name).logits)


@pytest.mark.parametrize(("stated", "written"), [({}, None), ({"head_dim": 4}, 4)])
def test_qwen2_states_only_an_unusual_head_size_since_fast_llm_refuses_the_key(stated, written, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = Qwen2Config(vocab_size=9, num_hidden_layers=1, **sizes, **stated)
    Qwen2ForCausalLM(config).save_pretrained(tmp_path / "source")
    blockport.convert(tmp_path / "source", tmp_path / "out", to="hf:qwen2")
    assert json.loads((tmp_path / "out/config.json").read_text()).get("head_dim") == written


def test_transformers_is_a_witness_for_experts_of_any_width(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 14, "num_attention_heads": 2, "num_key_value_heads": 2}
    MixtralForCausalLM(MixtralConfig(vocab_size=9, num_hidden_layers=1, **sizes)).save_pretrained(tmp_path)
    assert blockport.verify(tmp_path).checks["independent"].status == "passed"
