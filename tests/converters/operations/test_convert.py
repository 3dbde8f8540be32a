"""What `convert` promises about its output, whatever the model."""

import errno
import json
import os
import shutil
from collections import namedtuple

import pytest
import torch
from safetensors.torch import load_file

import blockport
from blockport.converters.formats.fast_llm import writer
from blockport.converters.io import publish
from blockport.converters.operations.options import ConvertOptions
from support.checkpoints import EXAMPLE, EXAMPLE_LOGITS
from support.editing import assert_recorded, assert_same_bits, copy, edit_tensors, metadata, stored

TARGETS = ("blockport", "fast-llm", "fast-llm-0.3", "fast-llm-0.2-split")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "blockport_report.json"}


@pytest.mark.parametrize("target", TARGETS)
def test_the_same_input_gives_the_same_bytes(target, tmp_path):
    blockport.convert(EXAMPLE, tmp_path / "a", to=target)
    blockport.convert(copy(EXAMPLE, tmp_path / "moved é"), tmp_path / "b", to=target)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_storage_types_are_kept_bit_for_bit(tmp_path):
    source = copy(EXAMPLE, tmp_path / "source")
    with edit_tensors(source) as tensors:
        for number, name in enumerate(tensors):
            tensors[name] = tensors[name].to([torch.bfloat16, torch.float16, torch.float32, torch.float64][number % 4])
        tensors["layers.1.mlp.layer_2.weight/weights"][0, :3] = torch.tensor([float("nan"), float("inf"), -0.0])
    blockport.convert(source, tmp_path / "native", to="blockport")
    report = blockport.convert(tmp_path / "native", tmp_path / "split", to="fast-llm-0.2-split")
    renames = {"conv1d_": "convolution.", "dt_proj_": "dt_proj."}
    for old, new in renames.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    assert_same_bits(stored(tmp_path / "split"), tensors)
    assert not any("cast" in operation for move in report.tensor_moves for operation in move.operations)


def test_dtype_casts_as_torch_does(tmp_path):
    blockport.convert(EXAMPLE, tmp_path / "wide", to="fast-llm")
    report = blockport.convert(EXAMPLE, tmp_path / "narrow", to="fast-llm", dtype=torch.bfloat16)
    expected = {name: tensor.bfloat16() for name, tensor in stored(tmp_path / "wide").items()}
    assert_same_bits(stored(tmp_path / "narrow"), expected)
    assert any("rounds" in note for note in report.notes)


def test_a_cast_that_overflows_leaves_nothing(tmp_path):
    source = copy(EXAMPLE, tmp_path / "source")
    with edit_tensors(source) as tensors:
        tensors["layers.3.mixer.D/weights"][5] = 1e5
    with pytest.raises(blockport.BlockportError, match=r"layers\.3\.mixer\.D.*100000.*float16"):
        blockport.convert(source, tmp_path / "deep" / "out", to="fast-llm", dtype="fp16")
    assert os.listdir(tmp_path) == ["source"]


@pytest.mark.parametrize("target", ["blockport", "fast-llm"])
def test_shards_respect_their_size(target, tmp_path):
    blockport.convert(EXAMPLE, tmp_path / "out", to=target, max_shard_size="30kB")
    shards = [load_file(path).values() for path in (tmp_path / "out").glob("*.safetensors")]
    assert len(shards) >= 5
    assert all(sum(tensor.nbytes for tensor in shard) <= 30_000 for shard in shards)
    assert_recorded(tmp_path / "out", EXAMPLE_LOGITS)


def test_side_files_come_along_and_stale_weights_are_named(tmp_path):
    source = copy(EXAMPLE, tmp_path / "source")
    files = {
        "tokenizer.json": b"{}",
        "README.md": "é".encode(),
        "LICENSE": b"",
        "notes/run.txt": b"x",
        "config.json": b"1",
    }
    (source / "notes").mkdir()
    for name, data in {**files, "model_9.safetensors": b"stale", ".DS_Store": b""}.items():
        (source / name).write_bytes(data)
    report = blockport.convert(source, tmp_path / "native", to="blockport")
    files["source.config.json"] = files.pop("config.json")
    assert {name: (tmp_path / "native" / name).read_bytes() for name in report.side_files} == files
    assert [item.name for item in report.dropped] == ["model_9.safetensors"]
    assert sorted(blockport.convert(tmp_path / "native", tmp_path / "again", to="fast-llm").side_files) == sorted(files)


def test_the_report_accounts_for_every_setting_and_tensor_and_is_stored(tmp_path):
    report = blockport.convert(EXAMPLE, tmp_path / "out", to="fast-llm")
    assert json.loads((tmp_path / "out" / "blockport_report.json").read_text()) == report.model_dump(mode="json")
    assert {name for move in report.tensor_moves for name in move.sources} == stored(EXAMPLE).keys()
    assert {move.target for move in report.tensor_moves} == stored(tmp_path / "out").keys()
    assert all(move.operations == [] for move in report.tensor_moves)
    assert {name: (tmp_path / "out" / name).stat().st_size for name in report.files} == report.files

    def paths(section, prefix=""):
        for key, value in section.items():
            yield from paths(value, f"{prefix}{key}.") if isinstance(value, dict) else [f"{prefix}{key}"]

    assert set(paths(metadata(EXAMPLE)["config"]["base_model"])) <= {change.source for change in report.config_changes}
    moved = {(change.source, change.target, change.new) for change in report.config_changes if change.old == 3}
    assert ("ssm.conv_kernel_dimension", "decoder.blocks.mamba_2.mixer.convolution_layer.kernel_size", 3) in moved
    assert not report.verified
    assert report.checks["logits"].status == "skipped"


@pytest.mark.parametrize("fault", ["a tensor", "half a tensor"])
def test_the_tensors_check_catches_a_writer_that_loses_something(fault, monkeypatch, tmp_path):
    export = writer.export

    def lossy(*arguments):
        tensors, name = export(*arguments), "decoder.1.mixer.key_value.weight/weights"
        half = tensors.pop(name).rows(0, 16)
        return tensors if fault == "a tensor" else {**tensors, name: half}

    monkeypatch.setattr(writer, "export", lossy)
    with pytest.raises(blockport.VerificationError, match=r"layers\.2\.self_attn\.key_value") as caught:
        blockport.convert(EXAMPLE, tmp_path / "out", to="fast-llm")
    assert caught.value.report.checks["tensors"].status == "failed"
    assert not os.listdir(tmp_path)


def test_a_dry_run_plans_the_same_and_writes_nothing(tmp_path):
    dry = blockport.convert(EXAMPLE, tmp_path / "a" / "out", to="fast-llm", dry_run=True, verify=True)
    assert not os.listdir(tmp_path)
    real = blockport.convert(EXAMPLE, tmp_path / "a" / "out", to="fast-llm")
    assert (dry.config_changes, dry.tensor_moves, dry.files) == (real.config_changes, real.tensor_moves, real.files)
    assert dry.checks["logits"].status == "skipped"


def test_progress_counts_every_byte(tmp_path):
    calls = []
    report = blockport.convert(EXAMPLE, tmp_path / "out", to="blockport", progress=lambda *call: calls.append(call))
    total = sum(report.files.values())
    assert (calls[0], calls[-1]) == (("writing", 0, total), ("writing", total, total))


def test_overwrite_replaces_the_destination_whole(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "old.txt").write_text("old")
    with pytest.raises(blockport.OutputError, match="--overwrite"):
        blockport.convert(EXAMPLE, tmp_path / "out", to="fast-llm")
    assert os.listdir(tmp_path / "out") == ["old.txt"]
    blockport.convert(EXAMPLE, tmp_path / "out", to="fast-llm", overwrite=True)
    assert "old.txt" not in os.listdir(tmp_path / "out")
    assert os.listdir(tmp_path) == ["out"]


def test_a_failed_overwrite_keeps_the_old_output(tmp_path):
    def fill_the_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    blockport.convert(EXAMPLE, tmp_path / "out", to="fast-llm")
    before = contents(tmp_path / "out")
    with pytest.raises(blockport.OutputError, match="disk is full"):
        blockport.convert(EXAMPLE, tmp_path / "out", to="blockport", overwrite=True, progress=fill_the_disk)
    assert contents(tmp_path / "out") == before
    assert os.listdir(tmp_path) == ["out"]


@pytest.mark.parametrize("destination", ["run/source", "run/source/new", "run", "link"])
def test_the_source_is_never_the_victim(destination, tmp_path):
    source = copy(EXAMPLE, tmp_path / "run" / "source")
    (tmp_path / "link").symlink_to(source)
    with pytest.raises(blockport.OutputError, match="sources are never changed"):
        blockport.convert(source, tmp_path / destination, to="fast-llm", overwrite=True)
    assert contents(source) == contents(EXAMPLE)


def test_too_little_space_is_refused_up_front(monkeypatch, tmp_path):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(100_000))
    with pytest.raises(blockport.OutputError, match=r"needs 14\d,\d{3} bytes, but only 100,000 are free"):
        blockport.convert(EXAMPLE, tmp_path / "out", to="fast-llm", progress=pytest.fail)


def test_everything_is_synced_before_the_output_appears(monkeypatch, tmp_path):
    synced, sync = {}, os.fsync

    def record(descriptor):
        synced[os.fstat(descriptor).st_ino] = (tmp_path / "out").exists()
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", record)
    blockport.convert(EXAMPLE, tmp_path / "out", to="fast-llm")
    assert not any(synced[path.stat().st_ino] for path in (tmp_path / "out", *(tmp_path / "out").iterdir()))
    assert synced[tmp_path.stat().st_ino]


def test_a_second_run_at_the_same_destination_is_refused_and_harms_nothing(tmp_path):
    def intrude(*_):
        with pytest.raises(blockport.OutputError, match="Another conversion is writing"):
            blockport.convert(EXAMPLE, tmp_path / "out", to="blockport")

    blockport.convert(EXAMPLE, tmp_path / "out", to="fast-llm", progress=intrude)
    assert_recorded(tmp_path / "out", EXAMPLE_LOGITS)


def test_what_a_killed_overwrite_left_is_put_back(tmp_path):
    staging = tmp_path / f".out{publish.STAGING_SUFFIX}"
    copy(EXAMPLE, staging / "old")
    copy(EXAMPLE, staging / "new")
    with pytest.raises(blockport.OutputError, match="--overwrite"):
        blockport.convert(EXAMPLE, tmp_path / "out", to="blockport")
    assert contents(tmp_path / "out") == contents(EXAMPLE)
    assert os.listdir(tmp_path) == ["out"]


@pytest.mark.parametrize("name", ["model_0.safetensors", "metadata.yaml"])
@pytest.mark.parametrize("change", ["rewritten", "truncated"])
def test_a_source_that_changes_during_the_run_is_noticed(change, name, tmp_path):
    file = copy(EXAMPLE, tmp_path / "source") / name

    def interfere(_stage, done, _total):
        if not done:
            os.truncate(file, file.stat().st_size // 2) if change == "truncated" else os.utime(file, ns=(1, 1))

    with pytest.raises(blockport.CheckpointError, match=f"{name} changed while it was being read"):
        blockport.convert(file.parent, tmp_path / "out", to="fast-llm", progress=interfere)
    assert os.listdir(tmp_path) == ["source"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"to": "gguf"}, "gguf.*fast-llm"),
        ({"dtype": "int8"}, "int8.*bfloat16"),
        ({"max_shard_size": "much"}, "max_shard_size 'much'"),
        ({"max_shard_size": 0}, "max_shard_size 0"),
        ({"code_date": "last June"}, "code_date 'last June'"),
        ({"keep_optimizer": True}, "it has none"),
    ],
)
def test_bad_options_name_themselves(options, message, tmp_path):
    with pytest.raises(blockport.UsageError, match=message):
        blockport.convert(EXAMPLE, tmp_path / "out", **{"to": "fast-llm", **options})


@pytest.mark.parametrize("size", ["1,5GB", "1,500", "1 500 MB", "1.5", "1.2.3GB", "2GB 500MB", "5GB,", "5 gigs", True])
def test_a_size_is_read_whole_or_not_at_all(size, tmp_path):
    with pytest.raises(blockport.UsageError, match=r"max_shard_size.*such as 500MB or 1\.5GB"):
        blockport.convert(EXAMPLE, tmp_path / "out", to="fast-llm", max_shard_size=size)


@pytest.mark.parametrize("size", [32_000, 32e3, "32000", "32_000", "32kB", " 32 kb ", "32K", ".032MB", "31.25KiB"])
def test_ways_to_write_a_size(size):
    assert ConvertOptions.parse(to="hf", max_shard_size=size).max_shard_size == 32_000


def test_a_bare_number_is_bytes_and_one_that_scatters_the_model_is_pointed_out(tmp_path):
    tiny, fair = (
        blockport.convert(EXAMPLE, tmp_path / "out", to="fast-llm", max_shard_size=size, dry_run=True)
        for size in ("5", "50000")
    )
    assert sum(name.endswith(".safetensors") for name in tiny.files) == len(tiny.tensor_moves)
    (warning,) = set(tiny.warnings) - set(fair.warnings)
    assert f"5 bytes, so the output has {len(tiny.tensor_moves)} weight files" in warning
    assert not any("shard size" in warning for warning in fair.warnings)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_vocabulary_with_a_byte_order_mark_keeps_its_first_token(encoding, tmp_path):
    (tokenizer := tmp_path / "tokenizer").mkdir()
    (tokenizer / "vocab.txt").write_bytes("[PAD]\r\n\u2028\r\né\r\n".encode(encoding))
    (tokenizer / "tokenizer_config.json").write_text(json.dumps({"pad_token": "[PAD]", "eos_token": "é"}))
    blockport.convert(EXAMPLE, tmp_path / "out", to="blockport", tokenizer=tokenizer)
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert (config.get("pad_token_id"), config.get("eos_token_id")) == (0, 2)


def test_a_stray_byte_in_a_checkpoints_metadata_is_named(tmp_path):
    file = copy(EXAMPLE, tmp_path / "source") / "metadata.yaml"
    file.write_bytes(b"#\n# caf\xe9\n" + file.read_bytes())
    with pytest.raises(blockport.ConfigError, match=r"metadata\.yaml.*0xE9 on line 2"):
        blockport.convert(file.parent, tmp_path / "out", to="fast-llm")
