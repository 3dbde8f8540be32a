"""The streaming comparison sees every value once, however its two tensors are laid out."""

import itertools

import numpy as np
import pytest

from blockport.converters.io.files import Extent, SourceFile
from blockport.converters.tensors import compare
from blockport.converters.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from blockport.converters.tensors.lazy import LazyTensor, concatenate, side_by_side

VALUES = np.random.default_rng(0).standard_normal((37, 23))


@pytest.fixture
def store(tmp_path, monkeypatch):
    for name, size in {"_STRIP_BYTES": 200, "_TILE_BYTES": 600, "_TRANSPOSED_BYTES": 2000, "_SMALL_BYTES": 0}.items():
        monkeypatch.setattr(compare, name, size)
    paths = (tmp_path / str(number) for number in itertools.count())

    def store(array, dtype=FLOAT32):
        (path := next(paths)).write_bytes(array.tobytes())
        return LazyTensor.stored(array.shape, dtype, Extent(SourceFile.at(path, "file"), 0, array.nbytes, "x"))

    return store


def layouts(store, values):
    return [
        store(values),
        store(values.T).transpose(),
        store(values[::-1]).take(range(36, -1, -1)),
        concatenate([store(values[:9].T).transpose(), store(values[9:])]),
        side_by_side([store(values[:, :5]), store(values[:, 5:].T).transpose()]),
    ]


def test_changed_values_are_counted_and_found_in_every_layout(store):
    values = VALUES.astype(np.float32)
    flipped = values.copy()
    flipped.view(np.uint32)[[8, 9, 36], [4, 0, 22]] ^= 1
    for other, changed, index in ((values, 0, None), (flipped, 3, 8 * 23 + 4)):
        pairs, done = list(itertools.product(layouts(store, values), layouts(store, other))), []
        assert set(compare.compare_bits(pairs, done.append)) == {compare.Comparison(changed, finite=True)}
        assert sum(done) == len(pairs) * values.nbytes
        assert {compare.first_difference(*pair) for pair in pairs} == {index}


@pytest.mark.parametrize("dtype", [FLOAT64, FLOAT32, FLOAT16, BFLOAT16], ids=str)
def test_only_nan_and_infinity_are_not_finite(store, dtype):
    kind = np.float32 if dtype == BFLOAT16 else np.dtype(dtype.name)
    for value in (np.nan, -np.nan, np.inf, -np.inf, np.finfo(kind).max, np.finfo(kind).min, -0.0):
        values = VALUES.astype(kind)
        values[20, 7] = value
        tensor = store(values.view(np.uint16)[:, 1::2] if dtype == BFLOAT16 else values, dtype)
        assert compare.compare_bits([(tensor, tensor)]) == [compare.Comparison(0, bool(np.isfinite(value)))]
