"""Identical parts are not run, and no flipped bit hides behind that or behind rounding."""

import json
import shutil

import pytest
import torch
from typer.testing import CliRunner

import blockport
from blockport.cli.main import app
from blockport.converters.operations import destination, forecast
from blockport.converters.parity import bytes_first
from blockport.converters.parity.execution import expert_groups, forward, memory, session
from support.checkpoints import EXAMPLE

RMS = {"type": "rms_norm"}
MLP = {"intermediate_size": 20, "gated": True}
MOE = {**MLP, "type": "moe", "experts": 7, "experts_per_token": 2}
BLOCK = {"mixer": {"type": "attention", "heads": 4, "rotary": {"type": "default"}}, "mlp": MLP, "normalization": RMS}


@pytest.fixture(scope="module")
def source(factory):
    return factory.make({"a": BLOCK, "b": {**BLOCK, "residual_scale": 0.3}}, add_linear_biases=False)


@pytest.fixture
def loaded(monkeypatch):
    """The sublayers that were given weights, each as the names of those."""
    names, assign = [], forward.assign

    def watch(module, *arguments):
        if type(module).__name__ == "Block":
            names.append([name for name, _ in module.named_parameters()])
        assign(module, *arguments)

    monkeypatch.setattr(forward, "assign", watch)
    return names


def stored_ranges(folder):
    for path in sorted(folder.glob("*.safetensors")):
        data = path.read_bytes()
        size = int.from_bytes(data[:8], "little")
        for name, entry in json.loads(data[8 : 8 + size]).items():
            if name != "__metadata__":
                yield name, path.name, 8 + size + entry["data_offsets"][0]


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def test_nothing_is_run_unless_it_is_asked_for(factory, loaded):
    report = factory.convert(EXAMPLE, "fast-llm")
    check = report.checks["logits"]
    assert (check.status, check.identical, report.verified, loaded) == ("passed", True, True, [])
    assert [block.identical for block in check.blocks] == [True] * 3
    assert report.environment.device is None

    check = blockport.convert(EXAMPLE, factory.path(), to="fast-llm", full_run=True).checks["logits"]
    assert (check.status, check.identical, len(loaded)) == ("passed", False, 12)
    assert not any(block.identical for block in check.blocks)


def test_only_what_differs_is_run(factory, source, loaded):
    check = factory.convert(source, "fast-llm").checks["logits"]
    assert (check.status, check.identical, len(loaded)) == ("passed", False, 4)
    assert [block.identical for block in check.blocks] == [True, False]


@pytest.mark.parametrize("norm", [RMS, {"type": "layer_norm", "zero_centered": True}], ids=["rms", "centred"])
def test_a_folded_logit_scale_needs_no_run_but_a_wrong_fold_fails(factory, norm):
    source = factory.make({"a": BLOCK}, head={"normalization": norm, "logits_scale_factor": 0.3})
    report = factory.convert(source, "fast-llm")
    assert (report.verified, report.checks["logits"].identical, report.environment.device) == (True, False, None)
    assert blockport.verify(source, report.destination, full_run=True).verified
    for wrong in (
        factory.alter(source, settings={"head.logits_scale_factor": 1.0}),
        factory.alter(report.destination, settings={"head.normalization.epsilon": 1e-3}),
        factory.alter(report.destination, lambda weights: weights["head.output_weights"][5].neg_()),
    ):
        assert blockport.verify(source, wrong).checks["logits"].sublayer == "head"


def test_a_fold_that_loses_the_digits_of_a_centred_norm_is_run_and_fails(factory):
    head = {"normalization": {**RMS, "zero_centered": True}, "logits_scale_factor": 1e-6}
    with pytest.raises(blockport.VerificationError, match="head"):
        factory.convert(factory.make({"a": BLOCK}, head=head), "fast-llm")


def test_where_the_extra_heads_branch_off_counts(factory):
    def split(weights):
        weights.update({name.replace("decoder.0", "decoder.1"): tensor for name, tensor in weights.copy().items()})

    whole = factory.make({"a": BLOCK}, prediction_blocks=["a"])
    blocks = {"a": BLOCK, "mixer": {**BLOCK, "mlp": None}, "mlp": {**BLOCK, "mixer": None}}
    parted = factory.alter(whole, split, {"blocks": blocks, "block_pattern": ["mixer", "mlp"], "num_blocks": 2})
    assert blockport.verify(whole, parted).checks["logits"].status == "failed"


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_verify_places_the_lowest_bit_of_any_tensor(factory, source, monkeypatch, dtype):
    blockport.convert(source, output := factory.path(), to="blockport", dtype=dtype)
    monkeypatch.setattr(session, "free_memory", lambda _: 0)  # Bytes alone must do.
    for name, file, offset in stored_ranges(output):
        flip(output / file, offset)
        check = blockport.verify(source, output).checks["logits"]
        flip(output / file, offset)
        block = int(name.split(".")[1]) if name.startswith("decoder") else None
        assert (check.status, check.first_block, check.tensors) == ("failed", block, [name])


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_verify_places_the_lowest_bit_of_a_tensor_that_absorbed_a_setting(factory, monkeypatch, dtype):
    embeddings, head = {"vocab_size": 48, "embedding_scale": 3}, {"normalization": RMS, "logits_scale_factor": 0.3}
    block = {**BLOCK, "residual_scale": 0.7, "normalization": {**RMS, "zero_centered": True}}
    source = factory.make({"a": block}, add_linear_biases=False, embeddings=embeddings, head=head)
    blockport.convert(source, output := factory.path(), to="hf:llama", dtype=dtype)
    monkeypatch.setattr(session, "free_memory", lambda _: 0)
    monkeypatch.setattr(bytes_first, "has_transformers", lambda: False)
    assert not blockport.verify(source, output).failed
    assert not blockport.verify(output, source).failed
    for name, file, offset in stored_ranges(output):
        flip(output / file, offset)
        check = blockport.verify(source, output).checks["logits"]
        flip(output / file, offset)
        assert (check.status, check.first_block, len(check.tensors)) == ("failed", 0 if "layers" in name else None, 1)


def test_a_run_does_not_excuse_a_flipped_bit(factory, source):
    name = "decoder.1.mixer.key.weight"
    other = factory.alter(source, lambda weights: weights[name].view(torch.int32)[2, 2].bitwise_xor_(1))
    check = blockport.verify(source, other).checks["logits"]
    assert (check.status, check.first_block, check.sublayer, check.tensors) == ("failed", 1, "mixer", [name])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_a_conversion_places_the_lowest_bit_of_any_tensor_even_under_a_fold(factory, source, monkeypatch, dtype):
    blockport.convert(source, sound := factory.path(), to="fast-llm", dtype=dtype)
    write_files = destination.write_files
    monkeypatch.setattr(session, "free_memory", lambda _: 0)
    for name, file, offset in stored_ranges(sound):

        def write_badly(files, advance, file=file, offset=offset):
            write_files(files, advance)
            flip(next(path for path in files if path.name == file), offset)

        monkeypatch.setattr(destination, "write_files", write_badly)
        with pytest.raises(blockport.VerificationError, match=name) as caught:
            factory.convert(source, "fast-llm", dtype=dtype)
        check = caught.value.report.checks["tensors"]
        assert check.first_block == (int(name.split(".")[1]) if name.startswith("decoder") else None)
        assert len(check.tensors) == 1


def test_a_large_mixture_runs_a_few_experts_at_a_time(factory, monkeypatch, loaded):
    source = factory.make({"a": {"mlp": {**MOE, "shared_experts": 1}}})
    whole = factory.convert(source, "blockport", dtype="bfloat16").checks["logits"]
    sizes, read_as = [], expert_groups.read_as
    monkeypatch.setattr(
        expert_groups, "read_as", lambda each, *rest: sizes.append(each.shape[0]) or read_as(each, *rest)
    )
    monkeypatch.setattr(memory, "EXPERT_VALUES", 3 * 3 * 24 * 20)
    monkeypatch.setattr(session, "free_memory", lambda _: 4 * 7 * 3 * 24 * 20)
    loaded.clear()

    grouped = factory.convert(source, "blockport", dtype="bfloat16").checks["logits"]
    assert (grouped.status, max(sizes)) == ("passed", 3)
    assert grouped.drift.max_error == pytest.approx(whole.drift.max_error, rel=1e-3)
    assert not any("mlp.layer_1.weight" in names for names in loaded)
    wrong = factory.alter(source, lambda weights: weights["decoder.0.mlp.layer_2.weight"][5].neg_())
    assert blockport.verify(source, wrong).checks["logits"].first_block == 0


def test_a_dry_run_says_what_will_not_fit(factory, source, monkeypatch):
    monkeypatch.setattr(forecast, "available_memory", lambda: 1000)
    same, folded = (factory.convert(source, to, dry_run=True) for to in ("blockport", "fast-llm"))
    assert "only compare bytes" in same.checks["logits"].detail
    assert not same.warnings
    assert "would run block 1 (`b`), mixer and 1 more" in folded.checks["logits"].detail
    assert any("logits check would be skipped. The mixer of block 1 needs" in each for each in folded.warnings)


def test_a_dry_run_prints_its_plan_when_the_disk_is_too_small(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=10)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    command = ["convert", str(EXAMPLE), str(tmp_path / "out"), "--to", "fast-llm"]
    shown = CliRunner().invoke(app, [*command, "--dry-run"]).stdout
    assert "Tensor moves" in shown
    assert "only 10 are free" in " ".join(shown.split())
    with pytest.raises(blockport.OutputError):
        blockport.convert(EXAMPLE, tmp_path / "out", to="fast-llm")
