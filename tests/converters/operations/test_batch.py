"""`batch` finds every checkpoint under a folder, converts each, and resumes when it is run again."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

import blockport
from blockport.converters.operations.batch.discover import discover
from support.checkpoints import EXAMPLE, EXAMPLE_LOGITS, fixture
from support.editing import assert_recorded, copy, edit_config


def step(path, source=EXAMPLE, finished=True):
    copy(source, path)
    if finished:
        (path / "ok").touch()
    return path


@pytest.fixture
def archive(tmp_path):
    root = tmp_path / "archive é"
    step(root / "a" / "export" / "fast_llm" / "900")
    step(root / "a" / "checkpoint" / "1000", fixture("current/v04-distributed-tp2").checkpoint)
    step(root / "a" / "checkpoint" / "1100", finished=False)
    step(root / "b" / "mamba 1", fixture("legacy/hybrid_m").checkpoint)
    os.truncate(step(root / "b" / "damaged") / "model_0.safetensors", 9999)
    (root / "data").mkdir()
    (root / "data" / "metadata.yaml").write_text("documents: 3\n")
    return root


def statuses(report):
    return {item.path: item.status for item in report.items}


def test_an_archive_is_mirrored_and_one_bad_checkpoint_stops_nothing(archive, tmp_path):
    calls = []
    report = blockport.batch(
        archive, tmp_path / "out", to="fast-llm", jobs=2, progress=lambda *call: calls.append(call)
    )
    assert statuses(report) == {
        "a/checkpoint/1000": "converted",
        "a/checkpoint/1100": "unfinished",
        "a/export/fast_llm/900": "converted",
        "b/damaged": "failed",
        "b/mamba 1": "failed",
    }
    assert ["truncated" in report.items[3].error, "Formats that fit" in report.items[4].error] == [True, True]
    assert report.failed
    assert ("checkpoints", 4, 4) in calls
    assert_recorded(tmp_path / "out" / "a" / "export" / "fast_llm" / "900", EXAMPLE_LOGITS)
    assert sorted(os.listdir(tmp_path / "out")) == ["a", "blockport_batch.json"]
    assert json.loads((tmp_path / "out" / "blockport_batch.json").read_text()) == report.model_dump(mode="json")


def test_a_dry_run_is_the_inventory(archive, tmp_path):
    report = blockport.batch(archive, tmp_path / "out", to="fast-llm", dry_run=True, jobs=1)
    rows = [(item.status, item.format, item.era) for item in report.items]
    assert rows[0] == ("ready", "distributed", "0.4")
    assert rows[4] == ("failed", "fast_llm", "0.2 (September 2025)")
    assert report.items[2].size == sum(path.stat().st_size for path in EXAMPLE.iterdir())
    assert not (tmp_path / "out").exists()


def test_a_rerun_redoes_only_what_changed(tmp_path):
    root, out = tmp_path / "root", tmp_path / "root" / "converted"
    for name in "abcd":
        step(root / name)

    def run(**options):
        return "".join(item.status[0] for item in blockport.batch(root, out, to="fast-llm", jobs=1, **options).items)

    assert (run(), run()) == ("cccc", "uuuu")
    with edit_config(root / "a") as config:
        config["transformer"]["window_size"] = 5
    (root / "b" / "README.md").write_text("new")
    os.truncate(out / "c" / "model_0.safetensors", 5)
    assert run() == "cccu"
    assert (out / "b" / "README.md").is_file()
    assert run(dtype="bfloat16", include=["d"]) == "c"


def test_an_output_that_no_batch_wrote_is_left_alone(tmp_path):
    step(tmp_path / "root" / "a")
    (tmp_path / "out" / "a").mkdir(parents=True)
    (tmp_path / "out" / "a" / "thesis.tex").write_text("mine")
    for dry_run in (True, False):
        (item,) = blockport.batch(tmp_path / "root", tmp_path / "out", to="fast-llm", dry_run=dry_run).items
        assert (item.status, item.format, "--overwrite" in item.error) == ("failed", "fast_llm", True)
    assert os.listdir(tmp_path / "out" / "a") == ["thesis.tex"]


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_an_output_into_which_another_source_links_is_not_replaced(link, tmp_path):
    root, out = tmp_path / "root", tmp_path / "out"
    step(root / "a")
    weights = step(root / "b") / "model_0.safetensors"
    weights.rename(touch(out / "a") / "weights")
    link(out / "a" / "weights", weights)
    for options in ({"dry_run": True}, {"include": ["a"]}):
        item = blockport.batch(root, out, to="fast-llm", overwrite=True, jobs=1, **options).items[0]
        assert (item.status, str(weights) in item.error) == ("failed", True)
    assert weights.read_bytes() == (EXAMPLE / "model_0.safetensors").read_bytes()


def test_a_script_needs_no_main_guard(tmp_path):
    step(tmp_path / "root" / "a")
    (tmp_path / "script.py").write_text("import blockport; print(blockport.batch('root', 'out', to='fast-llm').counts)")
    assert subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True) == "{'converted': 1}\n"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"include": ["b"]}, ["b/damaged", "b/mamba 1"]),
        ({"include": ["*/export/*", "damaged"]}, ["a/export/fast_llm/900", "b/damaged"]),
        ({"exclude": ["checkpoint", "b/"]}, ["a/export/fast_llm/900"]),
        ({"latest": True, "exclude": ["b"]}, ["a/checkpoint/1000", "a/checkpoint/1100"]),
        ({"latest": True, "include": ["export"]}, ["a/export/fast_llm/900"]),
    ],
)
def test_selection(archive, options, expected, tmp_path):
    report = blockport.batch(archive, tmp_path / "out", to="blockport", dry_run=True, jobs=1, **options)
    assert list(statuses(report)) == expected


def test_links_are_followed_once_and_loops_are_harmless(tmp_path):
    root = tmp_path / "root"
    step(root / "run" / "z")
    step(tmp_path / "elsewhere" / "model")
    links = {
        "latest": "run/z",
        "run/up": "..",
        "run/far up": "../..",
        "self": "self",
        "far": "../elsewhere",
        "gone": "nowhere",
    }
    for name, target in links.items():
        (root / name).symlink_to(target)
    assert [str(each.path) for each in discover(root)] == ["far/model", "run/z"]
    assert [str(each.path) for each in discover(root, follow_links=False) if not each.skipped_link] == ["run/z"]
    assert [str(each.path) for each in discover(root, follow_links=False) if each.skipped_link] == ["far"]


def test_a_checkpoint_inside_another_gets_its_own_output(tmp_path):
    step(step(tmp_path / "root") / "checkpoint-5")
    report = blockport.batch(tmp_path / "root", tmp_path / "out", to="blockport", jobs=1)
    assert report.counts == {"converted": 2}
    assert sorted(os.listdir(tmp_path / "out")) == ["_checkpoint", "blockport_batch.json", "checkpoint-5"]
    assert "checkpoint-5" not in os.listdir(tmp_path / "out" / "_checkpoint")


def test_each_run_can_have_its_own_code_date(tmp_path):
    step(tmp_path / "root" / "old", fixture("legacy/pr358_distributed_gpt").checkpoint)
    step(tmp_path / "root" / "new", fixture("current/v04-early-distributed").checkpoint)

    def run(code_date):
        return statuses(
            blockport.batch(
                tmp_path / "root", tmp_path / "out", to="blockport", dry_run=True, jobs=1, code_date=code_date
            )
        )

    assert run("2026-07-01")["new"] == "failed"
    assert run({"*": "2026-06-01", "old": "2025-09-18"}) == {"new": "ready", "old": "ready"}
    with pytest.raises(blockport.UsageError, match="'odl' matches no checkpoint"):
        run({"odl": "2025-09-18"})


def wait_for(condition):
    for _ in range(6000):
        if found := condition():
            return found
        time.sleep(0.01)
    pytest.fail("It never happened.")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "sent"), [("the batch", signal.SIGKILL), ("the batch", signal.SIGINT), ("its worker", signal.SIGKILL)]
)
def test_a_signal_costs_only_the_work_in_flight(victim, sent, tmp_path):
    root, out = tmp_path / "root", tmp_path / "out"
    for number in range(40):
        step(root / f"m{number:02}")
    command = [sys.executable, "-m", "blockport", "batch", root, out, "--to", "fast-llm", "--jobs", "1", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as batch:
        wait_for((out / "m02").exists)
        _, worker = psutil.Process(batch.pid).children(recursive=True)
        os.kill(batch.pid if victim == "the batch" else worker.pid, sent)
        output = batch.communicate()[0]
    if victim == "its worker":
        report = json.loads(output)
        assert (batch.returncode, report["counts"]) == (1, {"converted": 39, "failed": 1})
    else:
        wait_for(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
        assert not list(out.glob(".*/new"))

    finished = len(list(out.glob("m*")))
    counts = blockport.batch(root, out, to="fast-llm", jobs=1).counts
    assert (counts["unchanged"], counts.get("converted", 0)) == (finished, 40 - finished)
    assert sorted(os.listdir(out)) == ["blockport_batch.json", *sorted(os.listdir(root))]


def test_only_fast_llms_own_trainer_owes_an_ok_file(tmp_path):
    root = tmp_path / "root"
    step(root / "run" / "export" / "fast_llm" / "5")
    step(root / "run" / "export" / "starcoder2" / "6", fixture("legacy/hf_starcoder2").checkpoint, finished=False)
    step(root / "other" / "checkpoints" / "7", fixture("legacy/hf_starcoder2").checkpoint, finished=False)
    assert [str(each.path) for each in discover(root) if each.unfinished] == ["run/export/starcoder2/6"]
    blockport.batch(root, tmp_path / "out", to="blockport", jobs=1)
    assert [each.unfinished for each in discover(tmp_path / "out")] == [False, False]


def test_a_row_says_what_its_output_replaced(tmp_path):
    root, out = tmp_path / "root", tmp_path / "out"
    step(root / "a")
    step(root / "mamba", fixture("legacy/hybrid_m").checkpoint)

    def replaced(to, **options):
        return [item.replaced for item in blockport.batch(root, out, to=to, jobs=1, **options).items]

    assert replaced("blockport") == [None, None]
    (out / "a" / "scores.csv").touch()
    expected = [f"the blockport output of {root / 'a'}, and what was added to it: scores.csv", None]
    assert replaced("fast-llm", dry_run=True) == replaced("fast-llm") == expected
    assert replaced("fast-llm", include=["a"]) == [None]
    (out / "mamba" / "blockport_report.json").unlink()
    assert replaced("blockport", include=["mamba"], overwrite=True)[0].startswith("files that no batch wrote: config")


def test_the_stored_report_keeps_the_rows_of_earlier_runs(tmp_path, monkeypatch):
    root, out = tmp_path / "root", tmp_path / "out"
    for name in ("a", "b", "c"):
        step(root / name)
    os.truncate(step(root / "bad") / "model_0.safetensors", 9999)

    def stored():
        return {row["path"]: row for row in json.loads((out / "blockport_batch.json").read_text())["items"]}

    monkeypatch.chdir(tmp_path)
    blockport.batch("root", "out", to="fast-llm", jobs=1)
    report = blockport.batch(root, out, to="fast-llm", jobs=1, include=["b"])
    assert (statuses(report), report.failed) == ({"b": "unchanged"}, False)
    rows = stored()
    assert [row["status"] for row in rows.values()] == ["converted", "unchanged", "failed", "converted"]
    assert (rows["a"]["destination"], rows["a"]["warnings"]) == (str(out / "a"), report.items[0].warnings)

    for gone in (root / "a", root / "bad", out / "c"):
        shutil.rmtree(gone)
    blockport.batch(root, out, to="blockport", jobs=1, include=["b"])
    assert list(stored()) == ["a", "b"]
    assert stored()["a"]["warnings"][-1] == f"This row is from an earlier batch, of {root} to fast-llm."

    (out / "blockport_batch.json").write_text("{")
    blockport.batch(root, out, to="blockport", jobs=1, include=["b"])
    assert list(stored()) == ["b"]


def touch(folder, *names):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        (folder / name).write_bytes(bytes(10))
    return folder


@pytest.mark.parametrize(
    ("names", "reason"),
    [
        ([".metadata", "__0_0.distcp"], "torch.distributed.checkpoint"),
        (["model.safetensors", "optimizer.bin", "random_states_0.pkl"], "accelerate"),
        (["adapter_config.json", "adapter_model.safetensors"], "PEFT adapter"),
        (["mp_rank_00_model_states.pt"], "DeepSpeed"),
        (["model.gguf"], "exported for inference"),
        (["last.ckpt"], "last.ckpt, but no config that"),
        (["best.pth.tar"], "best.pth.tar, but no config that"),
        (["run.tar.gz"], "Unpack"),
    ],
)
@pytest.mark.parametrize("path", ["other", "run/checkpoints/5"])
def test_weights_that_cannot_be_read_get_a_row_and_are_no_failure(names, reason, path, tmp_path):
    touch(tmp_path / "root" / path, *names)
    touch(tmp_path / "root" / "data", "shard_0.bin", "shard_0.idx", "training_args.bin", "._model.pt", "notes.txt")
    report = blockport.batch(tmp_path / "root", tmp_path / "out", to="blockport")
    assert (statuses(report), report.failed) == ({path: "unreadable"}, False)
    assert reason in report.items[0].error
    assert report.items[0].size == 10 * len(names)


def test_unreadable_weights_neither_move_an_output_nor_count_as_the_latest_step(tmp_path):
    touch(step(tmp_path / "root" / "checkpoint-5") / "global_step5", "mp_rank_00_model_states.pt")
    touch(tmp_path / "root" / "checkpoint-6", "__0_0.distcp")
    report = blockport.batch(tmp_path / "root", tmp_path / "out", to="blockport", latest=True, jobs=1)
    assert [item.status for item in report.items] == ["converted", "unreadable", "unreadable"]
    assert report.items[0].destination == str(tmp_path / "out" / "checkpoint-5")


def test_a_row_warns_of_weights_that_lie_beside_its_checkpoint(tmp_path):
    touch(step(tmp_path / "root" / "a"), "ema.pt", "training_args.bin")
    for dry_run in (True, False, False):
        (item,) = blockport.batch(tmp_path / "root", tmp_path / "out", to="blockport", dry_run=dry_run, jobs=1).items
        assert item.warnings[-1] == "The output lacks ema.pt, which the checkpoint does not refer to."
    assert item.status == "unchanged"


@pytest.mark.slow
def test_a_full_run_redoes_what_only_bytes_proved_and_then_serves_any_batch(tmp_path):
    def run(**options):
        (item,) = blockport.batch(tmp_path / "root", tmp_path / "out", to="fast-llm", jobs=1, **options).items
        report = json.loads((tmp_path / "out" / "a" / "blockport_report.json").read_text())
        return item.status, item.verified, report["checks"]["logits"]["identical"]

    step(tmp_path / "root" / "a")
    assert run(verify=True) == ("converted", True, True)
    assert run(full_run=True) == ("converted", True, False)
    assert run(full_run=True) == run(verify=True) == ("unchanged", True, False)
