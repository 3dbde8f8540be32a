"""What PyTorch really saves is read bit for bit without it, and a hostile pickle is harmless."""

import io
import os
import pickle
import subprocess
import sys
import zipfile
from collections import OrderedDict

import pytest
import torch
import torch.distributed.checkpoint as dcp

from blockport import CheckpointError
from blockport.converters.containers.pytorch.distributed import DistributedSave
from blockport.converters.containers.pytorch.pickles import Key, Name, PickleError, read_pickle
from blockport.converters.containers.registry import read_container
from blockport.converters.io.source import LocalSource
from blockport.converters.tensors.compare import read_strips

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def views():
    base = torch.randn(4, 6, 5)
    marked = torch.randn(3)
    marked.tensor_model_parallel = True
    return OrderedDict(
        plain=base,
        inner=base[1:3],
        transposed=base[2].T,
        columns=base[0, :, 1:4],
        permuted=base.permute(2, 0, 1),
        stepped=base[1, 2, ::2],
        broadcast=base[0, 0].expand(3, 5),
        negated=torch._neg_view(base[3]),
        scalar=torch.tensor(7),
        empty=torch.zeros(0, 3),
        parameter=torch.nn.Parameter(torch.randn(2, 2).bfloat16()),
        marked=marked,
        flags=torch.tensor([True, False]),
    )


def assert_holds(path, state):
    found = read_container(LocalSource(path)).tensors
    assert found.keys() == state.keys()
    for name, expected in state.items():
        assert (found[name].shape, f"torch.{found[name].dtype}") == (tuple(expected.shape), str(expected.dtype)), name
        bits = expected.detach().resolve_neg().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
        assert b"".join(strip.tobytes() for strip in read_strips(found[name])) == bits.numpy().tobytes(), name
    return found


def rezipped(path, change=lambda name, data: data, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(path.with_name("again.bin"), "w", method) as new:
        for name in old.namelist():
            new.writestr(name, change(name.partition("/")[2], old.read(name)))
    return path.with_name("again.bin")


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("zipped", [True, False])
def test_every_kind_of_view_is_read(zipped, protocol, tmp_path):
    state = views() | ({"narrow": torch.randn(3, 2).to(torch.float8_e4m3fn)} if zipped else {})
    torch.save(state, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped, pickle_protocol=protocol)
    found = assert_holds(tmp_path / "a.pt", state)
    assert all(found[name].extents() for name in ("plain", "inner", "transposed", "parameter", "marked"))


def test_a_file_that_was_compressed_or_saved_big_endian_is_read(tmp_path):
    torch.save(state := views(), tmp_path / "a.pt")
    assert_holds(rezipped(tmp_path / "a.pt", method=zipfile.ZIP_DEFLATED), state)

    def swap(name, data):
        words = (data[start : start + 4][::-1] for start in range(0, len(data), 4))
        return b"big" if name == "byteorder" else b"".join(words) if name == "data/0" else data

    torch.save({"plain": state["plain"]}, tmp_path / "a.pt")
    assert_holds(big := rezipped(tmp_path / "a.pt", swap), torch.load(big))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.zeros(2, device="meta"), "only its shape"),
        (lambda: torch.eye(2).to_sparse(), "expected a dense tensor"),
        (lambda: torch.zeros(2, dtype=torch.complex64), "known element type"),
        (lambda: torch.zeros(1).expand(10**6, 10**6), "tensors that it can hold"),
        (lambda: 3, "found a int"),
    ],
)
def test_what_has_no_plain_values_is_refused(make, message, tmp_path):
    torch.save({"x": make()}, tmp_path / "a.pt")
    with pytest.raises(CheckpointError, match=message):
        read_container(LocalSource(tmp_path / "a.pt"))


def test_a_storage_shorter_than_its_tensor_is_refused(tmp_path):
    torch.save({"x": torch.zeros(9)}, tmp_path / "a.pt")
    short = rezipped(tmp_path / "a.pt", lambda name, data: data[:-4] if name == "data/0" else data)
    with pytest.raises(CheckpointError, match="all the values of x"):
        read_container(LocalSource(short))


def test_a_distributed_save_is_read_without_torch(tmp_path):
    state = {name: tensor for name, tensor in views().items() if name not in ("negated", "marked")}
    dcp.save({**state, "progress": {"step": 12}}, checkpoint_id=tmp_path, no_dist=True)
    assert_holds(tmp_path, state)
    assert DistributedSave(LocalSource(tmp_path)).open_object("progress.step").value == 12
    script = """
import pathlib, sys
sys.modules["torch"] = None
from blockport.converters.containers.registry import read_container
from blockport.converters.io.source import LocalSource
print(read_container(LocalSource(pathlib.Path(sys.argv[1]))).tensors["plain"].shape)
"""
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True) == "(4, 6, 5)\n"


def edit_metadata(change):
    def damage(folder):
        metadata = pickle.loads((folder / ".metadata").read_bytes())
        change(metadata, metadata.state_dict_metadata["x"], next(iter(metadata.storage_data.values())))
        (folder / ".metadata").write_bytes(pickle.dumps(metadata))

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "__0_0.distcp").unlink(), r"__0_0\.distcp: expected this file"),
        (lambda folder: os.truncate(folder / "__0_0.distcp", 900), r"__0_0\.distcp: .* it is truncated"),
        (lambda folder: os.truncate(folder / ".metadata", 200), r"\.metadata: expected a pickle"),
        (edit_metadata(lambda _, x, place: setattr(x, "size", torch.Size([5, 3]))), "cover its shape"),
        (edit_metadata(lambda _, x, place: setattr(x.chunks[0], "sizes", torch.Size([3, 4]))), "of shape"),
        (edit_metadata(lambda _, x, place: setattr(place, "relative_path", "../other")), "in its own folder"),
        (edit_metadata(lambda whole, x, place: whole.storage_data.clear()), "the chunks of x"),
    ],
)
def test_a_damaged_distributed_save_is_refused(damage, message, tmp_path):
    dcp.save({"x": torch.randn(4, 3)}, checkpoint_id=tmp_path, no_dist=True)
    damage(tmp_path)
    with pytest.raises(CheckpointError, match=message):
        read_container(LocalSource(tmp_path))


@pytest.mark.parametrize("protocol", range(2, 6))
def test_a_pickle_that_names_a_function_stays_data(protocol, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    plain = {"a": [1, 2**70, 0.5, None, True, "é", (1, (2,))], 3: {}}
    found = read_pickle(io.BytesIO(pickle.dumps([plain, Payload(), torch.float32], protocol)))
    assert found[::2] == [plain, Name("torch.float32")]
    assert (found[1].kind, found[1].arguments) == ("posix.mkdir", (str(tmp_path / "ran"),))
    assert not (tmp_path / "ran").exists()


def test_a_small_pickle_cannot_claim_time_or_memory():
    assert read_pickle(io.BytesIO(b"\x80\x02Nr\xff\xff\xff\x7f.")) is None
    # Hashing this key would visit 2**200 tuples.
    (key,) = read_pickle(io.BytesIO(b"\x80\x02})" + b"q\x00h\x00\x86" * 200 + b"Ns."))
    assert isinstance(key, Key)
    with pytest.raises(PickleError, match="bytes"):
        read_pickle(io.BytesIO(b"\x80\x04\x8e" + (2**50).to_bytes(8, "little")))
