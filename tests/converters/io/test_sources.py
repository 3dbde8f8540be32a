from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import load_file

import blockport
from blockport.converters.containers import registry
from blockport.converters.containers.base import Contents
from blockport.converters.containers.folder import side_files
from blockport.converters.io.litter import is_litter
from blockport.converters.io.source import LocalSource, MappedSource
from blockport.converters.runtime.weights import to_torch
from support.checkpoints import EXAMPLE, EXAMPLE_LOGITS

FILES = {"a.json": b"{}", "empty": b"", "inner/.metadata": b"hidden", "inner/deep/b.txt": b"text", "w.bin": b"12"}


@dataclass(frozen=True)
class InMemory:
    data: bytes

    @property
    def size(self):
        return len(self.data)

    def read(self, offset, into):
        into[:] = self.data[offset : offset + len(into)]


def remote(files, scratch, **options):
    return MappedSource.of("team/model", {name: InMemory(data) for name, data in files.items()}, scratch, **options)


@pytest.fixture(params=["folder", "paths", "remote"])
def source(request, tmp_path):
    for name, data in FILES.items():
        (tmp_path / "tree" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "tree" / name).write_bytes(data)
    return {
        "folder": LocalSource(tmp_path / "tree"),
        "paths": MappedSource.of("team/model", {name: tmp_path / "tree" / name for name in FILES}, tmp_path),
        "remote": remote(FILES, tmp_path),
    }[request.param]


def test_every_source_shows_the_same_tree(source):
    assert source.names() == ["a.json", "empty", "inner", "w.bin"]
    assert {name: each.file().read(0, 100) for name, each in source.walk()} == FILES
    assert (source / "inner/deep" / "b.txt").file().read(1, 2) == b"ex"
    assert list(side_files(source, {"a.json"})[0]) == ["empty", "inner/.metadata", "inner/deep/b.txt"]
    with pytest.raises(blockport.CheckpointError, match="inner/none: expected this file"):
        (source / "inner" / "none").file()


def test_a_local_copy_has_the_wanted_files_and_no_empty_stand_ins(source):
    with source.local_copy(lambda name: name != "w.bin") as copy:
        found = {name: each.path.read_bytes() for name, each in LocalSource(copy.path).walk()}
    assert {"a.json", "empty"} <= found.keys()
    assert found.items() <= FILES.items()


def test_a_remote_checkpoint_gives_the_recorded_logits(tmp_path):
    source = remote({path.name: path.read_bytes() for path in EXAMPLE.iterdir()}, tmp_path)
    report = blockport.verify(source, reference=EXAMPLE_LOGITS)
    assert (report.source.path, report.checks["independent"].status) == ("team/model", "passed")


@pytest.mark.parametrize("headers_only", [False, True])
def test_a_remote_torch_file_has_its_true_values(tmp_path, headers_only):
    state = {"plain": torch.randn(3, 4), "strided": torch.randn(4, 6)[:, ::2]}
    torch.save(state, tmp_path / "saved")
    source = remote({"weights": (tmp_path / "saved").read_bytes()}, tmp_path, headers_only=headers_only)
    tensors = registry.read_container(source / "weights").tensors
    torch.testing.assert_close({name: to_torch(each) for name, each in tensors.items()}, state, rtol=0, atol=0)


def test_a_container_can_be_a_folder(tmp_path, monkeypatch):
    class Nested:
        name = "a nested save"

        def detect(self, source):
            return (source / ".inner").is_file()

        def read(self, source):
            return Contents(registry.read_container(source / ".inner").tensors)

    source = remote({"step/.inner": EXAMPLE_LOGITS.read_bytes(), "notes": b"Nothing here"}, tmp_path)
    monkeypatch.setattr(registry, "CONTAINERS", [*registry.CONTAINERS, Nested()])
    assert registry.read_container(source / "step").tensors.keys() == load_file(EXAMPLE_LOGITS).keys()
    with pytest.raises(blockport.CheckpointError, match="notes: expected safetensors or a PyTorch file or .* a nested"):
        registry.read_container(source / "notes")


def test_litter():
    assert all(map(is_litter, [".git/HEAD", "a/.DS_Store", "a/._b.bin", "__MACOSX/a", ".cache/a", "a/__pycache__"]))
    assert not any(map(is_litter, [".metadata", ".gitattributes", "a/cache.json"]))
    assert not is_litter(".cache/a", caches=False)
