"""A batch tries several targets in order, says why a row failed, and migrates the configs of runs."""

import json
import os

import pytest
import yaml
from safetensors.numpy import load_file, save_file
from typer.testing import CliRunner

import blockport
from blockport.cli.main import app
from blockport.converters.formats.reading import read_checkpoint
from blockport.converters.operations.batch import targets
from blockport.converters.operations.options import ConvertOptions
from support.checkpoints import EXAMPLE, fixture
from support.editing import assert_recorded, copy
from support.runs import plant_run

MAMBA_1 = fixture("legacy/hybrid_m")


def rows(report, *fields):
    return {item.path: tuple(getattr(item, field) for field in fields) for item in report.items}


def test_each_checkpoint_gets_the_first_target_that_fits(tmp_path):
    root, out = tmp_path / "root", tmp_path / "out"
    copy(EXAMPLE, root / "a")
    copy(MAMBA_1.checkpoint, root / "b")
    os.truncate(copy(EXAMPLE, root / "c") / "model_0.safetensors", 9999)
    first = blockport.batch(root, out, to="fast-llm", jobs=1)
    assert rows(first, "status", "error_type") == {
        "a": ("converted", None),
        "b": ("failed", "unsupported-target"),
        "c": ("failed", "invalid-checkpoint"),
    }
    fits = [name for name, fit in blockport.inspect(root / "b").targets.items() if fit.fits]
    assert (first.items[1].fits, first.items[2].fits) == (fits, None)

    second = blockport.batch(root, out, to="fast-llm, fast-llm-0.3,blockport", jobs=1)
    assert rows(second, "status", "target") == {
        "a": ("unchanged", "fast-llm"),
        "b": ("converted", "fast-llm-0.3"),
        "c": ("failed", "fast-llm"),
    }
    assert_recorded(out / "b", MAMBA_1.expected)
    third = blockport.batch(root, out, to=["fast-llm", "fast-llm-0.3"], exclude="c", jobs=1)
    assert rows(third, "status", "fits") == {"a": ("unchanged", first.items[0].fits), "b": ("unchanged", fits)}


@pytest.mark.parametrize("to", ["fast-llm,", "fast-llm,nothing", [], None])
def test_every_target_is_checked_before_any_work(tmp_path, to):
    with pytest.raises(blockport.UsageError, match="Invalid to"):
        blockport.batch(EXAMPLE, tmp_path / "out", to=to)


def test_a_step_without_ok_is_taken_on_request_if_it_is_whole(tmp_path):
    exports = tmp_path / "root" / "export" / "fast_llm"
    (copy(EXAMPLE, exports / "1") / "ok").touch()
    copy(EXAMPLE, exports / "2")
    os.truncate(copy(EXAMPLE, exports / "3") / "model_0.safetensors", 9999)
    report = blockport.batch(
        tmp_path / "root", tmp_path / "out", to="fast-llm", latest=True, include_unfinished=True, jobs=1
    )
    assert rows(report, "status") == {"export/fast_llm/2": ("converted",), "export/fast_llm/3": ("unfinished",)}
    assert ["`ok` file" in warning for warning in report.items[0].warnings] == [True]
    assert "truncated" in report.items[1].error


def test_configs_follow_their_checkpoints_and_edits_are_kept(tmp_path):
    root, out = tmp_path / "root", tmp_path / "out"
    run = plant_run(root)
    (copy(EXAMPLE, run / "export" / "fast_llm" / "9") / "ok").touch()
    plant_run(root, fixture("legacy/distributed_m2d_tp2"), "runs/b")
    (plant_run(root, name="runs/c") / "config.yaml").unlink()
    arguments = ["batch", str(root), str(out), "--to", "fast-llm-resume,fast-llm,fast-llm-0.3", "--configs", "--jobs=1"]
    done = CliRunner().invoke(app, arguments)
    assert done.exit_code == 0, done.output

    report = json.loads((out / "blockport_batch.json").read_text())
    targets = ["fast-llm-resume", "fast-llm", "fast-llm-0.3", "fast-llm-resume"]
    assert [item["target"] for item in report["items"]] == targets
    warned = [any("crash" in warning for warning in item["warnings"]) for item in report["items"]]
    assert warned == [False, False, True, False]
    assert "To resume, use the target fast-llm-resume" in done.stdout

    resumed, fresh, absent = report["configs"]
    assert [resumed["status"], fresh["target"], absent["status"]] == ["migrated", "fast-llm-0.3", "missing"]
    assert resumed["command"] in done.stdout
    alone = blockport.migrate_run(run, tmp_path / "alone", dry_run=True).config.text
    written = out / "runs" / "a" / "training.yaml"
    assert written.read_text() == alone.replace(str(tmp_path / "alone"), str(written.parent))
    restart = yaml.safe_load((out / "runs" / "b" / "training.yaml").read_text())["run"]["experiment_dir"]
    assert (restart, fresh["command"]) == (str(out / "runs" / "b" / "restart"), None)
    assert "trains from step 0" in fresh["warnings"][0]

    written.write_text("edited")
    again = blockport.batch(root, out, to="fast-llm-resume", include="runs/a/checkpoint", configs=True)
    assert ([each.status for each in again.configs], written.read_text()) == (["kept"], "edited")
    stored = json.loads((out / "blockport_batch.json").read_text())["configs"]
    assert [each["path"] for each in stored] == ["runs/b/config.yaml", "runs/a/config.yaml"]


def test_the_steps_of_a_run_are_fitted_once(tmp_path, monkeypatch):

    tried, fit_targets = [], targets.fit_targets
    monkeypatch.setattr(targets, "fit_targets", lambda *args, **named: tried.append(1) or fit_targets(*args, **named))
    targets._fits_of.cache_clear()

    def fits(folder):
        return targets.targets_that_fit(read_checkpoint(folder), ConvertOptions(to="hf"))

    steps = [copy(EXAMPLE, tmp_path / name) for name in "12"]
    for number, step in enumerate(steps):
        metadata = yaml.safe_load((step / "metadata.yaml").read_text())
        metadata["metadata"]["completed_steps"] = number
        (step / "metadata.yaml").write_text(yaml.safe_dump(metadata))
    assert "fast-llm" in fits(steps[0])
    assert (fits(steps[1]), len(tried)) == (fits(steps[0]), 1)
    assert "fast-llm" not in fits(MAMBA_1.checkpoint)


def test_equal_configs_fit_other_targets_if_one_has_fillers(tmp_path):
    """A frozen MLP of zeros is no MLP, which is all that a `mamba` can hold."""

    block = {"mixer": {"type": "mamba"}, "mlp": None, "normalization": {"type": "rms_norm"}}
    config = {"hidden_size": 16, "embeddings": {"vocab_size": 9}, "blocks": {"a": block}}
    blockport.init(config | {"head": {"normalization": {"type": "rms_norm"}}}, tmp_path / "model")
    blockport.convert(tmp_path / "model", tmp_path / "root/zeros", to="fast-llm-0.3")
    shard = copy(tmp_path / "root/zeros", tmp_path / "root/ones") / "model_0.safetensors"
    save_file({name: value + 1 for name, value in load_file(shard).items()}, shard)
    found = rows(blockport.batch(tmp_path / "root", tmp_path / "out", to="blockport", jobs=1, dry_run=True), "fits")
    assert ["hf:mamba" in found[name][0] for name in ("zeros", "ones")] == [True, False]
