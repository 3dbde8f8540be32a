"""What Megatron-LM saved gives the logits that it computed, in every layout and operation."""

import json
import os
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import blockport
from blockport import CheckpointError, UsageError
from support.checkpoints import TOLERANCE
from support.megatron import GPT, HYBRID, ITERATION, LEGACY, error_of, rewrite, runs

STOCK = {"gpt-llama-tp1": "llama", "gpt-moe-ep2": "mixtral", "gdn-experts": "qwen3_next", "yarn": "llama"}
STOCK |= dict.fromkeys(("hybrid-tp1", "hybrid-tp2", "hybrid-tp2-legacy-torch"), "nemotron_h")
RANK = f"{ITERATION}/mp_rank_00/model_optim_rng.pt"


def check_logits(name, checkpoint, expected, output):
    assert error_of(checkpoint, expected) < TOLERANCE
    report = blockport.convert(checkpoint, output, to="hf")
    assert not report.failed
    assert error_of(output, expected) < TOLERANCE
    assert json.loads((output / "config.json").read_text())["model_type"] == STOCK.get(name, "blockport")
    if name in STOCK:
        advised = {"experts_implementation": "eager"} if "experts_implementation" in str(report.warnings) else {}
        model = AutoModelForCausalLM.from_pretrained(output, dtype=torch.float32, **advised)
        recorded = load_file(expected)
        with torch.no_grad():
            assert (model(recorded["input_ids"], use_cache=False).logits - recorded["logits"]).abs().max() < TOLERANCE


@pytest.mark.parametrize("run", runs(), ids=str)
def test_every_fixture_gives_its_logits(run, tmp_path):
    check_logits(str(run), run.checkpoint, run.expected, tmp_path / "out")


@pytest.mark.parametrize("name", ["gpt2", "gated-window-nope", "yarn", "latent-sigmoid", "latent-plain", "gdn-experts"])
def test_options_that_change_the_mathematics_are_carried(name, options, tmp_path):
    check_logits(name, options / name / "torch", options / name / "expected.safetensors", tmp_path / "out")


@pytest.mark.parametrize("name", ["tp2-vpp", "pp2-ep2", "tp2-ep2-etp1", "tp2-etp2"])
def test_the_ranks_of_the_legacy_layout_join_to_what_torch_dist_holds(name, options, tmp_path):
    assert not blockport.diff(options / name / "torch", options / name / "torch_dist").differs
    assert (
        blockport.convert(options / name / "torch", tmp_path / "out", to="blockport", dry_run=True)
        .checks["tensors"]
        .status
        == "passed"
    )
    run = shutil.copytree(options / name / "torch", tmp_path / "run")
    shutil.rmtree(max((run / ITERATION).iterdir()))
    with pytest.raises(CheckpointError, match="expected"):
        blockport.inspect(run)


@pytest.mark.parametrize("module", ["Transformer Engine's", "the old grouped one"])
def test_grouped_experts_are_read_as_sequential_ones(module, options, tmp_path):
    def regroup(saved):
        model, pattern = saved["model"], re.compile(r"(.*experts)\.local_experts\.(\d+)\.linear_fc(\d)\.weight")
        groups = {}
        for found in filter(None, map(pattern.fullmatch, list(model))):
            groups.setdefault((found[1], found[3]), []).append(model.pop(found[0]))
        for (prefix, number), experts in groups.items():
            if module == "the old grouped one":
                stack = torch.stack(experts).transpose(1, 2).contiguous()
                model[f"{prefix}.weight{number}"] = stack.view((16, -1) if number == "1" else (-1, 16))
            else:
                model |= {f"{prefix}.linear_fc{number}.weight{index}": each for index, each in enumerate(experts)}

    run = shutil.copytree(options / "tp2-etp2" / "torch", tmp_path / "run")
    for file in run.glob("*/*/*.pt"):
        rewrite(file, regroup)
    assert not blockport.diff(run, options / "tp2-etp2" / "torch_dist").differs


def test_the_optimizer_stays_behind_by_name(tmp_path):
    report = blockport.convert(HYBRID.checkpoint / ITERATION, tmp_path / "out", to="blockport", verify=True)
    assert report.verified
    assert (report.source.format, report.source.era, report.side_files) == ("megatron", "torch_dist", [])
    assert [item.name for item in report.dropped] == ["optimizer", "rng_state"]
    with pytest.raises(UsageError, match="does not read the optimizer of Megatron-LM"):
        blockport.convert(HYBRID.checkpoint, tmp_path / "other", to="fast-llm", keep_optimizer=True)


def test_an_edit_trims_the_padding(tmp_path):
    assert any("96 rows" in note and "--vocab-size" in note for note in blockport.inspect(GPT.checkpoint).notes)
    assert not blockport.edit(GPT.checkpoint, tmp_path / "out", vocab_size=95).failed
    recorded = load_file(GPT.expected)
    with torch.no_grad():
        logits = blockport.load(tmp_path / "out")(recorded["input_ids"][:, :1].clamp(max=94))
    kept = recorded["input_ids"][:, 0] < 95
    torch.testing.assert_close(logits[kept], recorded["logits"][kept, :1, :95], atol=TOLERANCE, rtol=0)


def test_the_run_folder_names_its_iteration_and_lends_its_files(tmp_path):
    run = GPT.copy(tmp_path / "run")
    (run / ITERATION).rename(run / "release")
    with pytest.raises(CheckpointError, match=f"expected the folder {ITERATION}"):
        blockport.inspect(run)
    (run / "latest_checkpointed_iteration.txt").write_text("release\r\n", "utf-8-sig")
    for name in ("wandb/log.txt", "vocab.json", "release/tokenizer/merges.txt"):
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_text("{}")
    assert sorted(blockport.inspect(run).side_files) == ["merges.txt", "vocab.json"]
    (run / "latest_checkpointed_iteration.txt").unlink()
    with pytest.raises(CheckpointError, match=r"Name one, such as .*release"):
        blockport.inspect(run)


def test_a_batch_takes_the_last_finished_iteration_of_each_run(tmp_path):
    first, second = GPT.copy(tmp_path / "checkpoints/a"), LEGACY.copy(tmp_path / "checkpoints/b")
    shutil.copytree(first / ITERATION, first / "iter_0000003")
    shutil.copytree(first / ITERATION, first / "iter_0000009", ignore=shutil.ignore_patterns(".metadata"))
    (second / ITERATION).rename(second / "iter_0000002")
    (second / "latest_checkpointed_iteration.txt").write_text("2")

    def statuses():
        report = blockport.batch(tmp_path, tmp_path / "out", to="hf", latest=True, jobs=1)
        return {item.path.removeprefix("checkpoints/"): item.status for item in report.items}

    assert statuses() == {f"a/{ITERATION}": "converted", "a/iter_0000009": "unfinished", "b/iter_0000002": "converted"}
    os.utime(second / "iter_0000002/mp_rank_01/model_optim_rng.pt", (0, 0))
    assert list(statuses().values()) == ["unchanged", "unfinished", "converted"]


@pytest.mark.parametrize(
    ("run", "file", "size", "message"),
    [
        (GPT, "__1_0.distcp", None, r"__1_0\.distcp: expected this file"),
        (GPT, "__1_0.distcp", 9000, r"__1_0\.distcp: .* it is truncated"),
        (GPT, ".metadata", None, r"\.metadata: expected this file"),
        (HYBRID, "common.pt", None, r"expected the trainer's `args` in common\.pt, or a run_config\.yaml"),
        (LEGACY, "mp_rank_01/model_optim_rng.pt", 9000, r"mp_rank_01/model_optim_rng\.pt: .* a damaged one"),
        (LEGACY, "mp_rank_01/model_optim_rng.pt", None, r"mp_rank_01/model_optim_rng\.pt: expected this file"),
    ],
)
def test_a_missing_or_truncated_file_is_named(run, file, size, message, tmp_path):
    path = run.copy(tmp_path / "run") / ITERATION / file
    path.unlink() if size is None else os.truncate(path, size)
    with pytest.raises(CheckpointError, match=message):
        blockport.convert(tmp_path / "run", tmp_path / "out", to="hf")
    assert not (tmp_path / "out").exists()


def test_ranks_of_different_iterations_are_refused(tmp_path):
    rewrite(LEGACY.copy(tmp_path / "run") / RANK, lambda saved: saved.update(iteration=6))
    with pytest.raises(CheckpointError, match="the ranks of one iteration"):
        blockport.inspect(tmp_path / "run")


def test_a_function_that_the_args_name_is_never_called(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    rewrite(HYBRID.copy(tmp_path / "run") / ITERATION / "common.pt", logger=Call())
    assert blockport.inspect(tmp_path / "run").hidden_size == 16
    rewrite(HYBRID.copy(tmp_path / "other") / ITERATION / "common.pt", hidden_size=Call())
    with pytest.raises(blockport.ConfigError, match=r"hidden_size: expected a whole number, found posix\.mkdir"):
        blockport.inspect(tmp_path / "other")
    assert not (tmp_path / "made").exists()


def test_checksums_of_a_run_cover_only_the_iteration_that_was_read(tmp_path):
    run = shutil.copytree(GPT.checkpoint, tmp_path / "run")
    files = {path.relative_to(run).as_posix() for path in run.rglob("*") if path.is_file()}
    shutil.copytree(run / ITERATION, run / "iter_0000001")
    report = blockport.convert(run, tmp_path / "out", to="blockport", checksums=True)
    assert report.checksums.source.keys() == files
    assert blockport.verify(run, tmp_path / "out", checksums=True).checksums.source == report.checksums.source
