"""Weights that store no architecture convert bit for bit, given a config."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml
from safetensors.torch import load_file, save_file
from transformers import LlamaConfig, LlamaForCausalLM
from typer.testing import CliRunner

import blockport
from blockport import CheckpointError
from blockport.cli.main import app
from support.checkpoints import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """An odd vocabulary is split unevenly, and a tied head is stored twice."""
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=101, tie_word_embeddings=True, **sizes))
    model.save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    return folder, model.state_dict()


def assert_same_bits(output, original):
    (shard,) = output.glob("*.safetensors")
    torch.testing.assert_close(load_file(shard), load_file(original / "model.safetensors"), rtol=0, atol=0)


def moments(state):
    return {"state": {name: {"exp_avg": tensor + 1} for name, tensor in state.items()}}


def accelerate(folder, state):
    dcp.save({"model": state}, checkpoint_id=folder / "pytorch_model_fsdp_0")
    dcp.save({"optimizer": moments(state)}, checkpoint_id=folder / "optimizer_0")
    (folder / "random_states_0.pkl").touch()


def nested(folder, state):
    compiled = {f"_orig_mod.{name}": tensor for name, tensor in state.items()}
    average = {name: tensor + 1 for name, tensor in state.items()}
    torch.save(
        {"ema": average, "state_dict": compiled, "optimizer": {"state": {0: torch.ones(1)}}}, folder / "last.ckpt"
    )


FORMS = {
    "distributed": (
        lambda folder, state: dcp.save({**state, "optim": moments(state)}, checkpoint_id=folder),
        ["optim"],
    ),
    "application": (
        lambda folder, state: dcp.save(
            {"app": {"model": state, "optim": moments(state)}, "step": 3}, checkpoint_id=folder
        ),
        ["app.optim", "step"],
    ),
    "accelerate": (accelerate, ["optimizer_0", "random_states_0.pkl"]),
    "gathered": (lambda folder, state: torch.save(state, folder / "pytorch_model_fsdp.bin"), []),
    "nested under transformers' name": (
        lambda folder, state: torch.save({"model": state, "optimizer": moments(state)}, folder / "pytorch_model.bin"),
        ["optimizer"],
    ),
    "nested": (nested, ["ema", "optimizer"]),
    "safetensors": (
        lambda folder, state: save_file({k: v.clone() for k, v in state.items()}, folder / "a.safetensors"),
        [],
    ),
}


def saved(form, folder, state):
    folder.mkdir(parents=True)
    FORMS[form][0](folder, state)
    return folder


@pytest.mark.parametrize("form", FORMS)
def test_a_config_is_given_or_lies_beside_the_weights(form, llama, tmp_path):
    original, state = llama
    source = saved(form, tmp_path / "source", state)
    with pytest.raises(CheckpointError, match=r"config\.json.*--config"):
        blockport.inspect(source)
    report = blockport.convert(source, tmp_path / "given", to="hf", config=original / "config.json")
    assert_same_bits(tmp_path / "given", original)
    assert sorted(item.name for item in report.dropped if item.name != "lm_head.weight") == FORMS[form][1]
    assert (report.source.format, report.side_files) == ("pytorch", [])
    shutil.copy(original / "config.json", source)
    assert not blockport.diff(source, original).differs


def test_a_native_config_describes_a_lone_file(tmp_path):
    config = {"hidden_size": 8, "embeddings": {"vocab_size": 9}, "blocks": {"a": {"mixer": {"type": "mamba"}}}}
    (tmp_path / "model.yaml").write_text(yaml.safe_dump(config))
    model = blockport.ModelConfig.parse(config).get_layer()
    torch.save({"model": model.state_dict(), "epoch": 1}, tmp_path / "train_state.pt")
    loaded = blockport.load(tmp_path / "train_state.pt", config=tmp_path / "model.yaml")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_tensors_that_the_config_does_not_describe_are_never_lost_silently(llama, tmp_path):
    original, state = llama
    config = json.loads((original / "config.json").read_text())

    def inspect(content, **changes):
        torch.save(content, tmp_path / "a.pt")
        return blockport.inspect(tmp_path, config=config | changes)

    assert "Left out value_head" in inspect({"policy": state, "value_head": {"weight": torch.ones(2)}}).warnings[0]
    with pytest.raises(CheckpointError, match="one under 'student.', one under 'teacher.'"):
        inspect({"teacher": state, "student": dict(state)})
    with pytest.raises(CheckpointError, match=r"found model\.layers\.1"):
        inspect(state, num_hidden_layers=1)
    assert "was not used" in blockport.inspect(original, config=config).notes[-1]


@pytest.mark.slow
def test_the_commands_take_the_config(llama, tmp_path):
    original, state = llama
    source, config = saved("accelerate", tmp_path / "root/checkpoint-2", state), original / "config.json"
    saved("distributed", tmp_path / "root/checkpoint-1", state)
    shutil.copytree(original, tmp_path / "root/plain")

    def run(*arguments):
        result = CliRunner().invoke(app, [*map(str, arguments), "--json"])
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    assert run("inspect", source, "--config", config)["era"] == "distributed checkpoint"
    assert run("inspect", source, "--source-config", config, "--config")["hidden_size"] == 16
    run("convert", source, tmp_path / "converted", "--to", "blockport", "--config", config)
    assert run("verify", source, tmp_path / "converted", "--config", config)["verified"]
    run("diff", source, original, "--config", config)
    run("edit", source, tmp_path / "edited", "--vocab-size", 100, "--source-config", config, "--no-check")
    batch = ["batch", tmp_path / "root", tmp_path / "out", "--to", "hf", "--jobs", 1]
    rows = {item["path"]: item["status"] for item in run(*batch)["items"]}
    assert rows == {"checkpoint-1": "unreadable", "checkpoint-2": "unreadable", "plain": "converted"}
    rows = {item["path"]: item["status"] for item in run(*batch, "--latest", "--config", config)["items"]}
    assert rows == {"checkpoint-2": "converted", "plain": "unchanged"}


@pytest.mark.slow
def test_a_real_fsdp2_save_of_two_processes_converts_bit_for_bit(llama, tmp_path):
    original, _ = llama
    command = [sys.executable, "-P", ROOT / "tests/support/fsdp_save.py", original, tmp_path / "save"]
    ranks = [subprocess.Popen([*command, rank], env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}) for rank in "01"]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    assert len(list((tmp_path / "save").glob("*.distcp"))) == 2
    report = blockport.convert(tmp_path / "save", tmp_path / "out", to="hf", config=original / "config.json")
    assert_same_bits(tmp_path / "out", original)
    assert [item.name for item in report.dropped] == ["optimizer", "lm_head.weight"]


def test_a_native_config_lies_beside_a_file_with_transformers_name(llama, tmp_path):
    blockport.convert(llama[0], tmp_path / "native", to="blockport")
    (shard,) = (tmp_path / "native").glob("*.safetensors")
    (source := tmp_path / "source").mkdir()
    torch.save(load_file(shard), source / "pytorch_model.bin")
    shutil.copy(tmp_path / "native/config.json", source)
    assert not blockport.diff(source, llama[0]).differs
