"""`migrate_run` turns an experiment folder into one that Fast-LLM 0.4 resumes."""

import json
import os

import pytest
import yaml
from typer.testing import CliRunner

import blockport
from blockport.cli.main import app
from support.checkpoints import fixture
from support.editing import assert_recorded, copy
from support.runs import SAVED, plant_run


def read(path):
    return yaml.safe_load(path.read_text())


def edit(run, change):
    config = read(run / "config.yaml")
    change(config)
    (run / "config.yaml").write_text(yaml.safe_dump(config))


def test_the_new_folder_holds_the_last_finished_step_and_a_config_for_it(tmp_path):
    old, new = plant_run(tmp_path, pretrained={"path": "gone", "format": "llama"}), tmp_path / "new run"
    copy(SAVED.checkpoint, old / "checkpoint" / "10")
    report = blockport.migrate_run(old, new, verify=True, strict=True)

    assert sorted(os.listdir(new)) == ["blockport_run.json", "checkpoint", "training.yaml"]
    assert os.listdir(new / "checkpoint") == ["7"]
    assert json.loads((new / "blockport_run.json").read_text()) == report.model_dump(mode="json")
    assert report.command == f"fast-llm train gpt --config '{new}/training.yaml'"
    assert "never finished saving step 10" in report.warnings[0]
    assert report.checkpoint.checks["optimizer"].status == "passed"
    assert_recorded(new / "checkpoint" / "7", SAVED.expected)

    config, saved = read(new / "training.yaml"), read(new / "checkpoint" / "7" / "metadata.yaml")
    assert saved["format"] == "distributed"
    assert config["model"]["base_model"] == saved["config"]["base_model"]
    assert config["model"]["distributed"] == {"world_size": 1}
    assert config["run"]["experiment_dir"] == str(new)
    assert config["data"]["datasets"]["training"] == {"type": "memmap", "path": str(tmp_path / "data" / "shard")}
    assert "pretrained" not in config


@pytest.mark.parametrize(
    ("gpus", "in_a_row", "launcher"),
    [(None, 16, "fast-llm"), (4, 4, "--standalone --nproc_per_node 4"), (16, 1, "--nnodes 2 --nproc_per_node 8")],
)
def test_any_number_of_gpus_keeps_the_tokens_per_step(tmp_path, gpus, in_a_row, launcher):
    report = blockport.migrate_run(plant_run(tmp_path), tmp_path / "new", gpus=gpus, dry_run=True)
    config = report.config.config
    assert (config["data"]["micro_batch_size"], config["schedule"]["depth_first_micro_batches"]) == (32, in_a_row)
    assert (report.config.tokens_per_step, config["model"]["distributed"]["world_size"]) == (512, gpus or 1)
    assert launcher in report.command
    assert not (tmp_path / "new").exists()


def test_only_settings_that_would_change_the_checkpoints_model_are_left_to_do(tmp_path):
    old = plant_run(tmp_path)
    stated = {"mlp_lr_scale": 0, "hidden_dropout": 0.0, "attention_dropout": 0.1, "kv_channels": 8, "type": None}
    edit(old, lambda config: config["model"]["base_model"]["transformer"].update(stated))
    done = CliRunner().invoke(app, ["migrate-run", str(old), str(tmp_path / "new"), "--strict"])
    assert done.exit_code == 1
    assert done.stdout.endswith(f"fast-llm train gpt --config {tmp_path}/new/training.yaml\n")
    left = json.loads((tmp_path / "new" / "blockport_run.json").read_text())["config"]["obsolete_keys"]
    assert [key.rpartition(".")[2] for key in left] == ["attention_dropout", "mlp_lr_scale"]


def test_a_verbose_config_states_every_type_as_null(tmp_path):
    old = plant_run(tmp_path)
    plain = blockport.migrate_config(old / "config.yaml", to="fast-llm").config["model"]
    edit(old, lambda config: config["model"]["base_model"]["ssm"].update(type=None))
    assert blockport.migrate_config(old / "config.yaml", to="fast-llm").config["model"] == plain


def test_a_folder_in_which_training_went_on_is_never_replaced(tmp_path):
    old, new = plant_run(tmp_path), tmp_path / "new"
    blockport.migrate_run(old, new)
    with pytest.raises(blockport.OutputError, match="overwrite"):
        blockport.migrate_run(old, new)
    assert "training.yaml" in blockport.migrate_run(old, new, overwrite=True).checkpoint.replaced
    copy(SAVED.checkpoint, new / "checkpoint" / "9")
    with pytest.raises(blockport.OutputError, match="which a trainer saved"):
        blockport.migrate_run(old, new, overwrite=True)


def test_refusals_say_what_to_do(tmp_path):
    old, new = plant_run(tmp_path), tmp_path / "new"
    with pytest.raises(blockport.CheckpointError, match="one step of a run"):
        blockport.migrate_run(old / "checkpoint" / "7", new)
    with pytest.raises(blockport.UsageError, match="cannot be divided evenly over 3 GPUs"):
        blockport.migrate_run(old, new, gpus=3)
    with pytest.raises(blockport.UnsupportedTargetError, match=r"cannot resume.*Its weights fit.*fast-llm-0\.3"):
        blockport.migrate_run(plant_run(tmp_path, fixture("legacy/distributed_m2d_tp2"), "runs/b"), new)
    (old / "config.yaml").unlink()
    with pytest.raises(blockport.ConfigError, match=r"has no config\.yaml"):
        blockport.migrate_run(old, new)
    (old / "checkpoint" / "7" / "ok").unlink()
    with pytest.raises(blockport.CheckpointError, match="no checkpoint has the `ok` file"):
        blockport.migrate_run(old, new)
    assert not new.exists()
