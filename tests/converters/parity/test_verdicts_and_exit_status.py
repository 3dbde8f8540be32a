"""A report and an exit status claim no more than was checked, and blame the side that is at fault."""

import json
from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import blockport
from blockport.cli.main import app
from blockport.converters.core.report import Check, ConversionReport, ParityReport
from blockport.converters.operations.batch.task import perform
from blockport.converters.parity import checks
from blockport.converters.parity.execution import session
from support.checkpoints import EXAMPLE, EXAMPLE_LOGITS, fixtures

RMS = {"type": "rms_norm"}
ATTENTION = {"type": "attention", "heads": 4, "rotary": {"type": "default"}}
BLOCK = {"mixer": ATTENTION, "mlp": {"intermediate_size": 20, "gated": True}, "normalization": RMS}
LLAMA = {"num_blocks": 2, "head": {"normalization": RMS}, "add_linear_biases": False}
WEIGHT = "decoder.1.mlp.layer_2.weight"


@pytest.fixture(scope="module")
def source(factory):
    return factory.make({"a": BLOCK}, **LLAMA)


@pytest.fixture(scope="module")
def stock(factory, source):
    return factory.alter(source, to="hf:llama")


@pytest.fixture
def no_memory(monkeypatch):
    monkeypatch.setattr(session, "free_memory", lambda _: 0)


def run_out_of_memory(*_, **__):
    raise MemoryError


def command(*arguments):
    result = CliRunner().invoke(app, ["verify", *map(str, arguments), "--json"])
    return result.exit_code, json.loads(result.stdout)


def statuses(report):
    return report["checks"]["logits"]["status"], report["checks"]["independent"]["status"]


def test_transformers_on_one_side_does_not_verify_a_pair(factory, stock, monkeypatch):
    monkeypatch.setattr(checks, "check_logits", run_out_of_memory)
    status, report = command(factory.make({"a": BLOCK}, noise=0, **LLAMA), stock)
    assert (statuses(report), report["verified"], status) == (("skipped", "passed"), False, 1)
    assert not ParityReport.model_validate(report | {"verified": True}).verified


def test_transformers_on_the_output_does_not_verify_a_conversion(factory, source, monkeypatch):
    monkeypatch.setattr(checks, "check_logits", run_out_of_memory)
    report = factory.convert(source, "hf:llama", full_run=True).model_dump(mode="json")
    assert (statuses(report), report["verified"]) == (("skipped", "passed"), False)
    assert not ConversionReport.model_validate(report | {"verified": True}).verified


def test_transformers_does_not_pass_in_place_of_a_recording(stock, monkeypatch, tmp_path):
    monkeypatch.setattr(checks, "check_recording", run_out_of_memory)
    save_file({"input_ids": torch.zeros(1, 2).long(), "logits": torch.zeros(1, 2, 300)}, tmp_path / "logits")
    status, report = command(stock, "--reference", tmp_path / "logits")
    assert (statuses(report), report["verified"], status) == (("skipped", "skipped"), False, 1)


def test_transformers_on_the_source_does_not_pass_in_place_of_the_output(factory, stock, monkeypatch):
    def check_transformers(_checkpoint, role, *_, **__):
        return Check(status="skipped" if role == "the output" else "passed", detail=role)

    monkeypatch.setattr(checks, "check_transformers", check_transformers)
    assert factory.convert(stock, "hf").checks["independent"].status == "skipped"


def test_a_check_that_was_asked_for_and_skipped_exits_with_1(factory, source, stock, no_memory):
    pair = [source, stock, "--full-run"]
    for arguments in (pair, [stock], [source, "--kernels"], [EXAMPLE, "--reference", EXAMPLE_LOGITS]):
        status, report = command(*arguments)
        assert (status, report["verified"], statuses(report)) == (1, False, ("skipped", "skipped")), arguments
    shown = CliRunner().invoke(app, ["verify", *map(str, pair)]).stdout
    assert "Unfinished: logits did not run" in shown


@pytest.mark.parametrize("arguments", [["convert"], ["batch", "--jobs", "1"]], ids=lambda each: each[0])
def test_an_output_that_could_not_be_checked_is_kept_and_exits_with_1(
    factory, source, no_memory, monkeypatch, arguments
):
    # A batch's work stays in this process, since a child would see the machine's real memory.
    in_process = nullcontext(lambda task, _: perform(task, lambda *_: None))
    monkeypatch.setattr("blockport.converters.operations.batch.run.local_converter", lambda *_: in_process)

    def run(*flags):
        return CliRunner().invoke(
            app, [*arguments, str(source), str(output), "--to", "fast-llm", "--dtype", "bf16", *flags]
        )

    output = factory.path()
    assert run("--verify", "--dry-run").exit_code == 0
    result = run("--verify", "--json")
    assert (result.exit_code, bool(json.loads(result.stdout))) == (1, True)
    assert "output was kept, but the logits check could not be made" in result.stderr
    assert len(list(output.rglob("metadata.yaml"))) == 1
    assert run("--overwrite").exit_code == 0


def test_a_rerun_does_not_trust_a_stored_verified(factory, source):
    def rerun(**options):
        (item,) = blockport.batch(source, output, to="fast-llm", jobs=1, **options).items
        return item.status, item.verified

    output = factory.path()
    assert rerun() == ("converted", False)
    (path,) = output.rglob("blockport_report.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"verified": True}))
    assert rerun() == ("unchanged", False)
    assert rerun(verify=True) == ("converted", True)
    assert rerun(verify=True) == ("unchanged", True)


def test_kernels_and_a_comparison_with_itself_verify_nothing(source, tmp_path):
    (tmp_path / "link").symlink_to(source)
    for other, name in (("--kernels", "kernels"), (source, "logits"), (tmp_path / "link", "logits")):
        status, report = command(source, other)
        assert (status, report["checks"][name]["status"], report["verified"]) == (0, "passed", False)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"num_blocks": 1}, "only the first has it"),
        ({"blocks.a.mixer.rotary.theta": 900}, "mixer.rotary.theta"),
        ({"blocks.a.mixer.window_size": 5}, "mixer.window_size"),
        ({"blocks.a.mlp.activation": "relu"}, "mlp.activation"),
        ({"blocks.a.normalization.epsilon": 0.1}, "epsilon"),
    ],
)
def test_configs_are_compared_when_no_model_fits(factory, source, no_memory, settings, words):
    check = blockport.verify(source, factory.alter(source, settings=settings)).checks["logits"]
    assert check.status == "failed"
    assert words in check.detail


def test_unrelated_models_fail_when_no_model_fits(factory, source, no_memory):
    mamba = factory.make({"a": {**BLOCK, "mixer": {"type": "mamba"}}}, **LLAMA)
    for other, words in ((EXAMPLE, "hidden size"), (mamba, "mixer.type")):
        check = blockport.verify(source, other).checks["logits"]
        assert (check.status, words in check.detail) == ("failed", True)


def test_a_setting_that_weights_could_make_up_for_is_only_listed(factory, source, no_memory):
    check = blockport.verify(source, factory.alter(source, settings={"blocks.a.residual_scale": 0.5})).checks["logits"]
    assert (check.status, check.settings) == ("skipped", ["residual_scale: 1.0 and 0.5"])


@pytest.mark.parametrize("fixture", fixtures("fast_llm"), ids=str)
def test_the_configs_of_a_correct_conversion_never_fail(factory, no_memory, fixture):
    for target, fit in blockport.inspect(fixture.checkpoint).targets.items():
        if fit.fits and target in ("fast-llm", "fast-llm-0.3", "hf"):
            assert not factory.convert(fixture.checkpoint, target).failed


@pytest.mark.parametrize(("value", "word"), [(torch.nan, "NaN"), (torch.inf, "infinity"), (-torch.inf, "infinity")])
@pytest.mark.parametrize(
    ("name", "dtype"), [(WEIGHT, None), (WEIGHT, "bfloat16"), ("embeddings.word_embeddings_weight", None)]
)
def test_a_source_that_is_not_finite_is_named(factory, source, name, dtype, value, word):
    broken = factory.alter(source, lambda weights: weights[name][3, 3].fill_(value))
    with pytest.raises(blockport.VerificationError, match=f"The source holds {word} in {name}") as caught:
        factory.convert(broken, "fast-llm", dtype=dtype)
    assert "differ" not in str(caught.value)
    assert "output holds" not in str(caught.value)


def test_every_check_names_the_checkpoint_that_holds_nan(factory, source):
    broken = factory.alter(source, lambda weights: weights[WEIGHT][3, 3].fill_(torch.nan), to="hf:llama")
    holds = f"holds NaN in {WEIGHT} (stored as model.layers.1.mlp.down_proj.weight)."
    found = blockport.verify(broken, kernels=True).checks
    assert all(found[name].detail.startswith(f"The source {holds}") for name in ("independent", "kernels"))
    found = blockport.verify(source, broken).checks
    assert all(found[name].detail.startswith(f"The other checkpoint {holds}") for name in ("logits", "independent"))
    assert (found["logits"].tensors, found["independent"].side) == ([WEIGHT], "other")


def test_a_recording_that_holds_nan_is_named(tmp_path):
    recording = load_file(EXAMPLE_LOGITS)
    recording["logits"][0, 3, 3] = torch.nan
    save_file(recording, tmp_path / "logits")
    check = blockport.verify(EXAMPLE, reference=tmp_path / "logits").checks["independent"]
    assert check.detail.startswith("The recording holds NaN")


def test_an_overflow_on_both_sides_is_not_called_a_difference(factory, source):
    huge = factory.alter(source, lambda weights: weights[WEIGHT].fill_(3e38))
    check = blockport.verify(huge, factory.alter(huge), full_run=True).checks["logits"]
    assert (check.status, check.first_block) == ("failed", 1)
    assert "Every stored value is finite" in check.detail
    assert "differ" not in check.detail
