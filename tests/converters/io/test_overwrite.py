"""Replacing a destination never harms a file that the run reads, and the report says what went."""

import json
import os
import shutil
import sys

import pytest

import blockport
from blockport.converters.io import hub
from support.checkpoints import EXAMPLE, EXAMPLE_LOGITS, ROOT
from support.editing import assert_recorded, copy
from support.runs import plant_run

CONFIG = ROOT / "examples" / "tiny-shared-hybrid.yaml"
TRAINING = ROOT / "examples" / "legacy-training.yaml"


def everything(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def linked(source, folder, link=os.symlink):
    folder.mkdir(parents=True)
    for path in source.iterdir():
        link(path, folder / path.name)
    return folder


def assert_refused(folder, call, *arguments, **options):
    before = everything(folder)
    with pytest.raises(blockport.OutputError, match=r"(never changed\. Name|Write the config elsewhere).*\.$"):
        call(*arguments, **{"to": "fast-llm", "overwrite": True, **options})
    assert everything(folder) == before


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize(("source", "destination"), [("view", "real"), ("real", "view"), ("view", "middle")])
def test_links_to_the_sources_files_count_in_both_directions(source, destination, link, dry_run, tmp_path):
    middle = linked(copy(EXAMPLE, tmp_path / "real"), tmp_path / "middle", link)
    linked(middle, tmp_path / "view", link)
    assert_refused(tmp_path, blockport.convert, tmp_path / source, tmp_path / destination, dry_run=dry_run)


@pytest.mark.parametrize("name", ["metadata.yaml", "model_0.safetensors", "README.md", "optimizer.pt"])
def test_one_linked_file_deep_in_the_destination_is_enough(name, tmp_path):
    source, deep = copy(EXAMPLE, tmp_path / "source"), tmp_path / "out" / "a" / "b"
    deep.mkdir(parents=True)
    (source / name).touch()
    (source / name).symlink_to((source / name).rename(deep / "other name"))
    assert_refused(tmp_path, blockport.convert, source, tmp_path / "out")


def test_a_link_to_a_folder_on_the_way_to_the_source(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "latest").symlink_to(copy(EXAMPLE, tmp_path / "run" / "step"))
    (tmp_path / "out" / "run").symlink_to(tmp_path / "run")
    view = linked(tmp_path / "out" / "latest", tmp_path / "view")
    assert_refused(tmp_path, blockport.convert, view, tmp_path / "out")
    (tmp_path / "out" / "latest").unlink()
    assert_refused(tmp_path, blockport.convert, tmp_path / "out" / "run" / "step", tmp_path / "out")


def test_what_a_killed_run_left_may_be_the_source(tmp_path):
    source = copy(EXAMPLE, tmp_path / ".out.blockport-partial" / "new")
    assert_refused(tmp_path, blockport.convert, source, tmp_path / "out", overwrite=False)


@pytest.mark.parametrize("through_links", [False, True])
@pytest.mark.parametrize(("option", "name"), [("tokenizer", "vocab.json"), ("modeling_files", "modeling_a.py")])
def test_folders_that_are_added_to_the_source(option, name, through_links, tmp_path):
    (folder := tmp_path / "out" / "added").mkdir(parents=True)
    (folder / name).write_text('{"a": 0}')
    added = {option: linked(folder, tmp_path / "view") if through_links else folder}
    for destination in (folder, folder.parent):
        assert_refused(tmp_path, blockport.convert, EXAMPLE, destination, **added)
    assert blockport.convert(EXAMPLE, folder / "inside", to="fast-llm", **added).side_files == [name]


def test_the_config_that_gives_a_tokenizer_its_ids(tmp_path):
    for name in ("tokenizer", "out"):
        (tmp_path / name).mkdir()
    (tmp_path / "tokenizer" / "vocab.json").write_text('{"a": 0}')
    (tmp_path / "out" / "config.json").write_text('{"eos_token_id": 0}')
    (tmp_path / "tokenizer" / "config.json").symlink_to(tmp_path / "out" / "config.json")
    assert_refused(tmp_path, blockport.convert, EXAMPLE, tmp_path / "out", tokenizer=tmp_path / "tokenizer")


def test_the_blobs_of_the_hub_clients_cache(monkeypatch, tmp_path):
    snapshot = linked(copy(EXAMPLE, tmp_path / "blobs"), tmp_path / "snapshots" / "abc")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(hub.HubModel, "cached", lambda *_: snapshot)
    assert_refused(tmp_path, blockport.convert, "hf://team/model", tmp_path / "blobs")


def test_the_config_of_init(tmp_path):
    (tmp_path / "out").mkdir()
    config = shutil.copyfile(CONFIG, tmp_path / "config.yaml")
    os.link(config, tmp_path / "out" / "config.yaml")
    assert_refused(tmp_path, blockport.init, config, tmp_path / "out")


def test_a_loop_of_links_is_named(tmp_path):
    (tmp_path / "out").symlink_to("out")
    with pytest.raises(blockport.OutputError, match=r"links.*another destination\.$"):
        blockport.convert(EXAMPLE, tmp_path / "out" / "new", to="fast-llm", overwrite=True)


def test_the_report_lists_what_is_removed(tmp_path):
    out = copy(EXAMPLE, tmp_path / "out")
    (out / "notes").mkdir()
    (out / "notes" / os.fsdecode(b"caf\xe9")).touch()
    (out / "data").symlink_to(copy(EXAMPLE, tmp_path / "data"))
    expected, before = ["data", "metadata.yaml", "model_0.safetensors", "notes/caf\\udce9"], everything(tmp_path)

    assert blockport.convert(EXAMPLE, out, to="blockport", overwrite=True, dry_run=True).replaced == expected
    assert everything(tmp_path) == before
    assert blockport.convert(EXAMPLE, out, to="blockport", overwrite=True).replaced == expected
    assert json.loads((out / "blockport_report.json").read_text())["replaced"] == expected
    assert_recorded(tmp_path / "data", EXAMPLE_LOGITS)
    assert blockport.convert(EXAMPLE, tmp_path / "new", to="blockport", overwrite=True).replaced == []
    (tmp_path / "file").touch()
    assert blockport.init(CONFIG, tmp_path / "file", overwrite=True).replaced == ["file"]


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_a_config_is_not_migrated_onto_itself(link, tmp_path):
    source = output = shutil.copyfile(TRAINING, tmp_path / "training.yaml")
    if link:
        link(source, output := tmp_path / "other.yaml")
    assert_refused(tmp_path, blockport.migrate_config, source, output=output)


@pytest.mark.parametrize(
    "output",
    [
        "old/metadata.yaml",
        "old/model_0.safetensors",
        "old/tokenizer.json",
        "link.yaml",
        "view/config.json",
        "native/config.json",
        "native/model.safetensors.index.json",
        "native/metadata.yaml",
    ],
)
def test_a_config_is_not_migrated_onto_a_checkpoint(output, tmp_path):
    old = copy(EXAMPLE, tmp_path / "old")
    (old / "tokenizer.json").write_text("{}")
    blockport.convert(old, tmp_path / "native", to="blockport")
    linked(tmp_path / "native", tmp_path / "view")
    (tmp_path / "link.yaml").symlink_to(old / "metadata.yaml")
    assert_refused(tmp_path, blockport.migrate_config, old / "metadata.yaml", output=tmp_path / output)


def test_a_config_may_be_kept_beside_a_checkpoint(tmp_path):
    output = copy(EXAMPLE, tmp_path / "old") / "training.yaml"
    for target in ("fast-llm", "fast-llm-0.3"):
        assert blockport.migrate_config(TRAINING, to=target, output=output, overwrite=True).text == output.read_text()
    assert_recorded(output.parent, EXAMPLE_LOGITS)


@pytest.mark.parametrize("option", ["config", "source_config"])
def test_the_configs_of_an_edit(option, tmp_path):
    blockport.convert(EXAMPLE, tmp_path / "out", to="blockport")
    given = {option: tmp_path / "out" / "config.json"}
    assert_refused(tmp_path, blockport.edit, EXAMPLE, tmp_path / "out", drop_blocks="1", **given)


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_the_dataset_that_a_training_config_names(link, tmp_path, monkeypatch):
    run = plant_run(tmp_path)
    monkeypatch.chdir(tmp_path)
    view = linked(tmp_path / "data", tmp_path / "view", link)
    for folder in (tmp_path / "data", view):
        assert_refused(tmp_path, blockport.migrate_config, run / "config.yaml", output=folder / "all.yaml")
        assert_refused(tmp_path, lambda *paths, to, **rest: blockport.migrate_run(*paths, **rest), run, folder)


def test_a_batch_keeps_the_config_that_it_was_given(tmp_path):
    copy(EXAMPLE, tmp_path / "root" / "a")
    paths, config = (tmp_path / "root", tmp_path / "out"), tmp_path / "out" / "a" / "config.json"
    blockport.batch(*paths, to="blockport", jobs=1)
    before = config.read_bytes()
    (row,) = blockport.batch(*paths, to="fast-llm", config=config, jobs=1).items
    assert (row.status, "which this run reads" in row.error, config.read_bytes()) == ("failed", True, before)


def test_a_batch_keeps_the_recording_of_another_checkpoint(tmp_path):
    root, out = tmp_path / "root", tmp_path / "out"
    copy(EXAMPLE, root / "a")
    copy(EXAMPLE, root / "b")
    (out / "a").mkdir(parents=True)
    (out / "a" / "kept").touch()
    (root / "a.logits").touch()
    (root / "b.logits").symlink_to(out / "a" / "kept")
    report = blockport.batch(root, out, to="fast-llm", reference="{name}.logits", include="a", overwrite=True, jobs=1)
    assert "holds kept, which this run reads" in report.items[0].error


def test_a_batch_says_which_config_it_replaced_and_never_replaces_the_runs_own(tmp_path):
    own, written = plant_run(tmp_path / "root") / "config.yaml", tmp_path / "out" / "runs" / "a" / "training.yaml"
    written.parent.mkdir(parents=True)
    before = own.read_bytes()

    def migrate(**options):
        paths = tmp_path / "root", tmp_path / "out"
        return blockport.batch(*paths, to="fast-llm-resume", configs=True, overwrite=True, jobs=1, **options).configs[0]

    written.symlink_to(own)
    assert (migrate().status, own.read_bytes()) == ("failed", before)
    written.unlink()
    written.write_text("edited")
    assert "would be replaced" in migrate(dry_run=True).warnings[0]
    assert "was replaced" in migrate().warnings[0]


def test_a_rerun_clears_what_a_worker_left_after_publishing_unless_a_source_is_there(tmp_path):
    root, out = tmp_path / "root", tmp_path / "out"
    copy(EXAMPLE, root / "a")
    blockport.batch(root, out, to="fast-llm", jobs=1)
    old = copy(EXAMPLE, out / ".a.blockport-partial" / "old")
    blockport.batch(root, out, to="fast-llm", dry_run=True, jobs=1)
    linked(old, root / "b")
    blockport.batch(root, out, to="fast-llm", include="a", jobs=1)
    assert_recorded(root / "b", EXAMPLE_LOGITS)
    shutil.rmtree(root / "b")
    assert blockport.batch(root, out, to="fast-llm", jobs=1).counts == {"unchanged": 1}
    assert sorted(os.listdir(out)) == ["a", "blockport_batch.json"]


def test_the_environment_of_a_judge(tmp_path):
    (python := tmp_path / "venv" / "bin" / "python").parent.mkdir(parents=True)
    python.symlink_to(sys.executable)
    assert_refused(tmp_path, blockport.convert, EXAMPLE, tmp_path / "venv", judge=python)


def test_a_batch_writes_its_rows_through_no_link_to_a_source(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "blockport_batch.json").symlink_to(copy(EXAMPLE, tmp_path / "root" / "a") / "metadata.yaml")
    assert_refused(tmp_path, blockport.batch, tmp_path / "root", tmp_path / "out")
