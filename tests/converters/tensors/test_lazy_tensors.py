"""Lazy tensors against torch, through both the evaluator and the streaming writer."""

import errno
import os
import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from blockport import UsageError
from blockport.converters.containers.safetensors import encode_header, read_header
from blockport.converters.io.source import LocalSource
from blockport.converters.runtime.weights import to_torch
from blockport.converters.tensors import evaluate, sequence, stream, tasks
from blockport.converters.tensors.dtypes import WEIGHT_TYPES
from blockport.converters.tensors.lazy import LazyTensor, concatenate, flatten, side_by_side
from blockport.converters.tensors.nodes import Stored
from blockport.model.config.initialization import NormalInitialization


def store(path, **tensors):
    save_file(tensors, path)
    return read_header(LocalSource(path)).tensors


def streamed(tensor, path):
    content = [encode_header({"x": tensor}, {}), tensor.node]
    stream.write_files({path: content}, lambda _: None)
    assert b"".join(sequence.read_content(content, path.parent)) == path.read_bytes()
    return load_file(path)["x"]


@pytest.fixture
def tiny_buffers(monkeypatch):
    """So that small matrices take the paths of huge ones."""
    for module in (tasks, stream, sequence):
        monkeypatch.setattr(module, "TILE_BYTES", 64)
    monkeypatch.setattr(tasks, "LARGE_TILE_BYTES", 200)
    for name, value in {"_COPY_BYTES": 52, "_SMALL_BYTES": 0}.items():
        monkeypatch.setattr(stream, name, value)
    sizes = {"_TRANSPOSE_ROWS": 3, "_TRANSPOSE_COLUMNS": 5, "_SKIPPABLE_BYTES": 16, "_STRIP_VALUES": 4}
    for name, value in sizes.items():
        monkeypatch.setattr(evaluate, name, value)


def random_step(rng, lazy, real):
    rows = len(real)
    start = rng.randrange(rows)
    count = rng.randint(1, rows - start)
    order = [rng.randrange(rows) for _ in range(rng.randint(1, 2 * rows))]
    dtype = rng.choice(["float32", "bfloat16", "float16"])
    steps = [
        lambda: (lazy.transpose(), real.T),
        lambda: (lazy.rows(start, count), real[start : start + count]),
        lambda: (lazy.take(order), real[order]),
        lambda: (concatenate([lazy.rows(start, count), lazy]), torch.cat([real[start : start + count], real])),
        lambda: (side_by_side([lazy, lazy.take(range(rows)[::-1])]), torch.cat([real, real.flip(0)], 1)),
        lambda: (lazy.cast(WEIGHT_TYPES[dtype]), real.to(getattr(torch, dtype))),
        lambda: (lazy.affine(0.3, -1), (real.double() * 0.3 - 1).float()),
    ]
    return rng.choices(steps, [3, 2, 1, 2, 1, 1, 1])[0]()


@pytest.mark.usefixtures("tiny_buffers")
@pytest.mark.parametrize("seed", range(8))
def test_random_expressions_equal_torch(seed, tmp_path):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    for trial in range(15):
        real = torch.randn(rng.randint(1, 23), rng.randint(1, 23))
        lazy = store(tmp_path / f"in{trial}", x=real)["x"]
        for _ in range(rng.randint(1, 6)):
            lazy, real = random_step(rng, lazy, real)
        assert torch.equal(to_torch(lazy), real)
        assert torch.equal(streamed(lazy, tmp_path / f"out{trial}"), real)
        start = rng.randrange(real.numel())
        flat = flatten([lazy, lazy], start, real.numel())
        expected = real.flatten().repeat(2)[start : start + real.numel()]
        assert torch.equal(to_torch(flat), expected)
        assert torch.equal(streamed(flat, tmp_path / f"flat{trial}"), expected)


def test_moves_that_undo_each_other_leave_one_range_copy(tmp_path):
    x = store(tmp_path / "in", x=torch.randn(12, 5))["x"]
    order = [3, 0, 2, 1, 7, 4, 6, 5, 11, 8, 10, 9]
    per_expert = concatenate([part.transpose() for part in x.split([4, 4, 4])])
    for undone in (
        concatenate(x.split([2, 7, 3])),
        x.transpose().transpose(),
        concatenate(x.transpose().split([2, 3])).transpose(),
        x.take(order).take(np.argsort(order).tolist()),
        concatenate([part.transpose() for part in per_expert.split([5, 5, 5])]),
    ):
        assert undone == x
        assert isinstance(undone.node, Stored)


def test_casts_never_cancel(tmp_path):
    real = torch.randn(3, 3)
    twice = store(tmp_path / "in", x=real)["x"].cast(WEIGHT_TYPES["bfloat16"]).cast(WEIGHT_TYPES["float32"])
    assert torch.equal(to_torch(twice), real.bfloat16().float())


@pytest.mark.parametrize("source", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("target", ["float32", "bfloat16", "float16"])
def test_casts_give_torchs_bits(source, target, tmp_path):
    bits = np.random.default_rng(0).integers(-(2**31), 2**31, 200_000).astype(np.int32)
    bits[:65536] = (np.arange(65536) << 16 | 0x8000).astype(np.int32)  # Every tie of bfloat16.
    real = torch.from_numpy(bits).view(getattr(torch, source))
    expected = real.to(getattr(torch, target))
    kept = expected.isfinite() | ~real.isfinite()
    ours = to_torch(store(tmp_path / "in", x=real[kept])["x"].cast(WEIGHT_TYPES[target]))
    nan = expected[kept].isnan()
    assert torch.equal(ours.isnan(), nan)
    assert torch.equal(ours[~nan].view(torch.uint8), expected[kept][~nan].view(torch.uint8))


@pytest.mark.parametrize("source", ["float32", "bfloat16"])
def test_a_cast_to_float16_gives_torchs_bits_where_most_values_are_ordinary(source, tmp_path):
    """Such values take a faster path than those above. This has every result, and both sides of every tie."""
    halves = torch.arange(-(2**15), 2**15).short().view(torch.float16).float().view(torch.int32)
    steps = torch.tensor([0, 1, 0xFFF, 0x1000, 0x1001, 0x1FFF, -1, -0x1000, -0x2000], dtype=torch.int32)
    real = (halves[:, None] + steps).view(torch.float32).to(getattr(torch, source)).flatten()
    real = real[real.half().isfinite() | real.isinf()]
    real = real[torch.randperm(len(real))][: len(real) // 6 * 6].reshape(-1, 6)
    lazy = store(tmp_path / "in", x=real)["x"].cast(WEIGHT_TYPES["float16"])
    assert torch.equal(to_torch(lazy).view(torch.int16), real.half().view(torch.int16))
    turned = streamed(lazy.transpose(), tmp_path / "out")
    assert torch.equal(turned.view(torch.int16), real.half().T.view(torch.int16))


@pytest.mark.parametrize(("value", "target"), [(65520.0, "float16"), (-1e5, "float16"), (3.4e38, "bfloat16")])
def test_a_cast_that_overflows_names_the_tensor(value, target, tmp_path):
    lazy = store(tmp_path / "in", wide=torch.tensor([1.0] * 9 + [value]))["wide"]
    with pytest.raises(UsageError, match=f"wide holds the value .* overflows {target}"):
        to_torch(lazy.cast(WEIGHT_TYPES[target]))


@pytest.mark.usefixtures("tiny_buffers")
@pytest.mark.parametrize("system", ["without range copies", "across file systems", "without sendfile"])
def test_the_portable_copy_gives_the_same_bytes(system, monkeypatch, tmp_path):
    def refuse(*_):
        raise OSError(errno.EXDEV, "cross-device")

    if system == "without sendfile":
        monkeypatch.setattr(os, "sendfile", refuse)
    if system != "without range copies":
        monkeypatch.setattr(os, "copy_file_range", refuse, raising=False)
    else:
        monkeypatch.delattr(os, "copy_file_range", raising=False)
        monkeypatch.delattr(os, "posix_fadvise", raising=False)
    real = torch.randn(9, 31)
    assert torch.equal(streamed(store(tmp_path / "in", x=real)["x"], tmp_path / "out"), real)


def test_drawn_values_do_not_depend_on_how_they_are_cut(tmp_path):
    drawn = LazyTensor.drawn((700, 1000), NormalInitialization(std=2), (1,))
    whole = to_torch(drawn)
    assert whole.std() == pytest.approx(2, rel=0.01)
    assert len({tuple(row[:4].tolist()) for row in whole}) == 700
    assert torch.equal(to_torch(drawn.rows(250, 300)), whole[250:550])
    assert torch.equal(streamed(drawn.transpose(), tmp_path / "out"), whole.T)
