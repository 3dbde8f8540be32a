"""`record`, `reference` and `judge` let a checkpoint's own code speak. Here that code is transformers."""

import json
import os
import runpy
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import blockport
from blockport.cli.main import app
from blockport.converters.core.table import Table
from blockport.errors import CheckpointError, MissingDependencyError, OutputError, UsageError, VerificationError
from support import hub_models
from support.checkpoints import EXAMPLE, EXAMPLE_LOGITS, fixture
from support.judges import failing_judge, replaying_judge


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own-code") / "mistral"
    hub_models.build("mistral", sliding_window=100, max_position_embeddings=256).save_pretrained(folder)
    return folder


@pytest.fixture
def run_here(tmp_path, monkeypatch):
    """Run the text of a script in this process, which spares an import of torch, and return its exit status."""
    for name in ("mamba_ssm", "causal_conv1d", "fla"):  # The script hides these.
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)

    def run(text, *arguments):
        (script := tmp_path / "script.py").write_text(text)
        monkeypatch.setattr(sys, "argv", [str(each) for each in (script, *arguments)])
        with mock.patch.dict(os.environ), pytest.raises(SystemExit) as stop:
            runpy.run_path(str(script), run_name="__main__")
        return stop.value.code

    return run


def swap_keys_and_values(monkeypatch):
    """Plant a mistake in the tables by which the readers and the writers of all formats place attention's tensors."""
    whole, other = Table.whole, {"key": "value", "value": "key"}

    def mistaken(table, name):
        return whole(table, ".".join(other.get(part, part) for part in name.split(".")))

    monkeypatch.setattr(Table, "whole", mistaken)


def witnesses(report):
    return [(each.kind, each.side, each.status) for each in report.checks["independent"].witnesses]


def test_a_mistake_that_reader_and_writer_share_is_consistent_alone_and_fails_with_a_judge(
    mistral, tmp_path, monkeypatch
):
    blockport.convert(mistral, source := tmp_path / "source", to="blockport")
    swap_keys_and_values(monkeypatch)
    monkeypatch.setitem(sys.modules, "transformers", None)  # Only the judge has the target's code, as with Fast-LLM.
    assert blockport.convert(source, tmp_path / "alone", to="hf:mistral", verify=True).evidence == "consistent"

    with pytest.raises(VerificationError, match="our model and transformers .* differ") as failure:
        blockport.convert(source, tmp_path / "judged", to="hf:mistral", judge=sys.executable)
    assert failure.value.report.evidence == "failed"
    assert ("judge", "output", "failed") in witnesses(failure.value.report)
    assert not (tmp_path / "judged").exists()


def test_a_mistake_in_reading_the_source_fails_with_a_reference(tmp_path, monkeypatch):
    report = blockport.convert(EXAMPLE, tmp_path / "right", to="fast-llm", reference=EXAMPLE_LOGITS)
    assert (report.evidence, witnesses(report)) == ("independent", [("reference", "source", "passed")])

    swap_keys_and_values(monkeypatch)
    assert blockport.convert(EXAMPLE, tmp_path / "alone", to="fast-llm", verify=True).evidence == "consistent"
    with pytest.raises(VerificationError) as failure:
        blockport.convert(EXAMPLE, tmp_path / "wrong", to="fast-llm", reference=EXAMPLE_LOGITS)
    assert failure.value.report.evidence == "failed"
    assert witnesses(failure.value.report) == [("reference", "source", "failed")]
    assert not (tmp_path / "wrong").exists()


def test_a_training_checkpoint_that_fails_its_reference_points_to_the_commit(tmp_path):
    source = fixture("legacy/pr358_distributed_gpt")
    recorded = load_file(source.expected)
    save_file(recorded | {"logits": -recorded["logits"]}, tmp_path / "logits")
    check = blockport.verify(source.checkpoint, reference=tmp_path / "logits").checks["independent"]
    assert check.status == "failed"
    assert "the very commit of Fast-LLM that wrote it" in check.detail


@pytest.mark.slow
def test_a_recording_and_a_judge_prove_both_sides(mistral, tmp_path):
    def run(*arguments):
        result = CliRunner().invoke(app, [*map(str, arguments), "--json"])
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    recorded = run("record", mistral, "-o", file := tmp_path / "logits.safetensors")
    assert (recorded["code"], recorded["inputs"]) == ("transformers", "116 random tokens")
    both = ["--reference", file, "--judge", sys.executable]
    converted = run("convert", mistral, tmp_path / "out", "--to", "hf:mistral", "--dtype", "bfloat16", *both)
    for report in (converted, run("verify", mistral, tmp_path / "out", *both)):
        found = [(each["kind"], each["side"], each["status"]) for each in report["checks"]["independent"]["witnesses"]]
        assert found[:2] == [("reference", "source", "passed"), ("judge", "output", "passed")]
        assert "neither side is unproven" in report["evidence_detail"]


@pytest.mark.slow
def test_a_judge_that_finds_a_tensor_missing_refuses_the_checkpoint(mistral, tmp_path):
    def shorten(tensors):
        return {name: tensor for name, tensor in tensors.items() if name != "model.norm.weight"}

    damaged = hub_models.edited(mistral, tmp_path / "damaged", tensors=shorten)
    (script := tmp_path / "record.py").write_text(blockport.recording_script())
    done = subprocess.run([sys.executable, script, damaged, "-o", tmp_path / "logits"], capture_output=True, text=True)
    assert done.returncode == 1
    assert "Nothing was recorded. ValueError: missing_keys: ['model.norm.weight']" in done.stderr
    assert not (tmp_path / "logits").exists()


@pytest.mark.parametrize("with_source", [True, False])
def test_the_printed_script_records_without_blockport(mistral, run_here, tmp_path, monkeypatch, with_source):
    text = CliRunner().invoke(app, ["record", "--print-script", *[str(mistral)] * with_source]).stdout
    file = tmp_path / "logits"
    with monkeypatch.context() as patch:
        for name in [name for name in sys.modules if name.partition(".")[0] == "blockport"]:
            patch.setitem(sys.modules, name, None)
        assert run_here(text, *[mistral] * (not with_source), "-o", file, "--device", "cpu") == 0

    about = {"code": "transformers", "version": transformers.__version__, "device": "cpu", "dtype": "float32"}
    assert safe_open(file, "pt").metadata() == about
    recorded = load_file(file)
    assert recorded["input_ids"].shape == (1, 116), "The sequence must be longer than the window."
    hub_models.assert_close(
        recorded["logits"], hub_models.logits_of(hub_models.pretrained(mistral), recorded["input_ids"])
    )
    report = blockport.convert(mistral, tmp_path / "out", to="fast-llm", reference=file)
    assert f"On the source transformers {transformers.__version__} agrees" in report.evidence_detail
    assert run_here(text, mistral, "-o", file) == 2, "An existing recording is kept."


def test_the_script_quotes_the_reason_behind_an_error_that_points_to_a_log(mistral, run_here, monkeypatch, capsys):
    def refuse(*_, **__):
        try:
            {}["rotary"]
        except KeyError:
            raise ValueError("See the logs.")  # noqa: B904 - as Fast-LLM raises it

    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", refuse)
    assert run_here(blockport.recording_script(mistral, mistral.parent / "logits")) == 1
    assert "Nothing was recorded. ValueError: See the logs. KeyError: 'rotary'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("outcome", "status", "words", "error"),
    [
        (
            {"problem": "In a field: " * 99 + "no such key", "refused": True},
            "failed",
            "refuses .*no such key",
            CheckpointError,
        ),
        ({"problem": "no module torch"}, "skipped", "could not run .*no module torch", MissingDependencyError),
        (None, "skipped", "killed by signal 9", MissingDependencyError),
    ],
)
def test_nothing_is_published_unless_the_other_code_answers(tmp_path, outcome, status, words, error):
    python = failing_judge(tmp_path / "python", outcome)
    with pytest.raises(VerificationError, match=words) as failure:
        blockport.convert(EXAMPLE, tmp_path / "out", to="fast-llm", judge=python)
    assert witnesses(failure.value.report) == [("judge", "output", status)]
    assert not failure.value.report.verified
    assert CliRunner().invoke(app, ["verify", str(EXAMPLE), "--judge", str(python)]).exit_code == 1
    with pytest.raises(error, match=words):
        blockport.record(EXAMPLE, tmp_path / "logits", python=python)
    assert list(tmp_path.iterdir()) == [python]


def test_requests_that_cannot_work_are_refused_before_anything_runs(tmp_path):
    python = replaying_judge(tmp_path / "python", EXAMPLE_LOGITS)
    with pytest.raises(UsageError, match="not a program"):
        blockport.convert(EXAMPLE, tmp_path / "out", to="fast-llm", judge=tmp_path / "absent")
    with pytest.raises(UsageError, match="no other code can judge"):
        blockport.convert(EXAMPLE, tmp_path / "out", to="blockport", judge=python)
    with pytest.raises(OutputError, match="lies in the checkpoint"):
        blockport.record(shutil.copytree(EXAMPLE, tmp_path / "old"), tmp_path / "old/logits", python=python)
    (tmp_path / "logits").write_text("mine")
    with pytest.raises(OutputError, match="exists"):
        blockport.record(EXAMPLE, tmp_path / "logits", python=python)
    with pytest.raises(UsageError, match=r"Fast-LLM 0\.1"):
        blockport.record(fixture("legacy/sep24_state_dict").checkpoint, tmp_path / "other", python=python)
    assert not (tmp_path / "python.json").exists()


@pytest.mark.slow
def test_a_batch_finds_each_recording_beside_its_checkpoint(tmp_path):
    root, python = tmp_path / "runs", replaying_judge(tmp_path / "python", EXAMPLE_LOGITS)
    for name in ("beside", "inside", "lacking", "wrong"):
        shutil.copytree(EXAMPLE, root / name)
    shutil.copy(EXAMPLE_LOGITS, root / "beside.logits.safetensors")
    shutil.copy(EXAMPLE_LOGITS, root / "inside/inside.logits.safetensors")
    recorded = load_file(EXAMPLE_LOGITS)
    save_file(recorded | {"logits": -recorded["logits"]}, root / "wrong.logits.safetensors")

    def run(**options):
        report = blockport.batch(root, tmp_path / "out", to="fast-llm", jobs=1, **options)
        return {item.path: item for item in report.items}

    def statuses(**options):
        return [item.status for item in run(reference="{name}.logits.safetensors", **options).values()]

    rows = run(reference="{name}.logits.safetensors")
    assert {path: (row.status, row.evidence) for path, row in rows.items()} == {
        "beside": ("converted", "independent"),
        "inside": ("converted", "independent"),
        "lacking": ("failed", "unverified"),
        "wrong": ("failed", "failed"),
    }
    assert "blockport record" in rows["lacking"].error
    assert rows["inside"].warnings == rows["beside"].warnings
    assert statuses(include=["beside"]) == ["unchanged"]
    assert statuses(include=["beside"], judge=python) == ["converted"], "The judge has not seen this output."
    assert statuses(include=["beside"], judge=python) == ["unchanged"]
    shutil.copy(root / "wrong.logits.safetensors", root / "beside.logits.safetensors")
    assert statuses(include=["beside"], judge=python) == ["failed"]
