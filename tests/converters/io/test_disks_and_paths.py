"""Real disks that refuse, odd paths, and systems that lack Linux's calls."""

import fcntl
import os
import subprocess
import sys
import unicodedata
from contextlib import closing

import pytest

import blockport
from blockport.converters.core.report import REPORT_FILE
from blockport.converters.io.files import Extent, SourceFile
from blockport.converters.tensors import stream
from support.checkpoints import EXAMPLE, EXAMPLE_LOGITS, fill
from support.editing import assert_recorded, copy


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != REPORT_FILE}


@pytest.mark.parametrize("threads", [False, True])
def test_a_disk_that_fills_up_during_the_run_keeps_the_old_output_and_nothing_else(threads, small_disk, monkeypatch):
    blockport.convert(EXAMPLE, small_disk / "out", to="blockport")
    before = contents(small_disk / "out")
    if threads:
        monkeypatch.setattr(stream, "_SMALL_BYTES", 0)

    with pytest.raises(blockport.OutputError, match="the disk is full. Nothing was left behind"):
        blockport.convert(
            EXAMPLE, small_disk / "out", to="fast-llm", overwrite=True, progress=lambda *_: fill(small_disk)
        )

    assert sorted(os.listdir(small_disk)) == ["ballast", "out"]
    assert contents(small_disk / "out") == before


def test_a_spare_core_copies_into_tmpfs_without_the_lock_and_survives_a_full_one(small_disk, tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "_WORTH_MAPPING", 0)
    data = os.urandom(30_000)
    (tmp_path / "in").write_bytes(data)
    extent = Extent(SourceFile.at(tmp_path / "in", "in"), 7, 20_000, "x")
    shared = stream._Shared(cores=2)
    with closing(stream._Worker(shared)) as worker, shared.write_lock, (small_disk / "out").open("w+b") as out:
        out.truncate(100_000)
        assert worker._copy_through_mapping(extent, out.fileno(), 5001)
        assert out.read() == bytes(5001) + data[7:20_007] + bytes(100_000 - 25_001)
        fill(small_disk)
        assert not worker._copy_through_mapping(extent, out.fileno(), 20_000)


def test_a_batch_on_a_full_disk_says_so(small_disk):
    fill(small_disk)
    with pytest.raises(blockport.OutputError, match="No space left|disk is full"):
        blockport.batch(EXAMPLE.parent, small_disk / "out", to="fast-llm")
    assert [path for path in small_disk.rglob("*") if path.is_file()] == [small_disk / "ballast"]


def test_a_read_only_destination(small_disk):
    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    for write in (blockport.convert, blockport.batch):
        with pytest.raises(blockport.OutputError, match="not writable|Read-only"):
            write(EXAMPLE, small_disk / "out", to="fast-llm")


@pytest.mark.parametrize(
    "name", ["modèle final (v2)", unicodedata.normalize("NFD", "é 模型"), "a\u202fb [x] *%s'\"$HOME"]
)
def test_an_odd_path_gives_what_a_plain_one_does(name, tmp_path):
    outputs = []
    for folder in (tmp_path / "plain", tmp_path / name):
        (copy(EXAMPLE, folder / "in") / f"{name}.txt").write_text("notes")
        assert blockport.convert(folder / "in", folder / folder.name, to="fast-llm", verify=True).verified
        outputs.append(contents(folder / folder.name))
    assert outputs[0] == outputs[1]
    assert outputs[1][f"{name}.txt"] == b"notes"


def test_converting_without_the_calls_that_only_linux_has(monkeypatch, tmp_path):
    for name in ("copy_file_range", "posix_fadvise", "preadv"):
        monkeypatch.delattr(os, name, raising=False)
    # What macOS has in their place, here as a request that does nothing.
    flushed = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", -51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda _, request: flushed.append(request))
    monkeypatch.setattr(stream, "_SMALL_BYTES", 0)

    for target in ("blockport", "fast-llm"):
        blockport.convert(EXAMPLE, tmp_path / "out", to=target, overwrite=True)

    assert set(flushed) == {-51}
    assert_recorded(tmp_path / "out", EXAMPLE_LOGITS)
    assert os.listdir(tmp_path) == ["out"]


def test_a_prompt_from_a_terminal_in_another_encoding_is_refused():
    command = [sys.executable, "-X", "utf8", "-m", "blockport", "generate", EXAMPLE, b"caf\xe9"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert "set the terminal to UTF-8" in done.stderr
