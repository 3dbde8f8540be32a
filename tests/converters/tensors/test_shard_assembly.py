"""Chunks with offsets make a whole tensor, if they cover it exactly."""

import pytest
import torch

from blockport.converters.runtime.weights import from_torch, to_torch
from blockport.converters.tensors.shards import Chunk, assemble
from blockport.errors import CheckpointError


def chunks_of(whole, boxes):
    return [
        Chunk(tuple(start for start, _ in box), from_torch("t", whole[*(slice(*at) for at in box)])) for box in boxes
    ]


@pytest.mark.parametrize(
    ("shape", "boxes"),
    [
        ((), [[]]),
        ((5,), [[(3, 5)], [(5, 5)], [(0, 3)]]),
        ((4, 6), [[(0, 4), (2, 6)], [(0, 4), (0, 2)]]),
        ((4, 6), [[(0, 4), (0, 2)], [(0, 1), (2, 6)], [(1, 4), (2, 3)], [(1, 4), (3, 6)]]),
        ((2, 4, 3), [[(0, 2), (1, 4), (0, 3)], [(0, 2), (0, 1), (0, 3)]]),
        ((2, 4, 3), [[(0, 1), (0, 4), (0, 3)], [(1, 2), (0, 4), (1, 3)], [(1, 2), (0, 4), (0, 1)]]),
    ],
)
def test_chunks_along_any_axes_give_the_whole_tensor(shape, boxes):
    whole = torch.randn(shape)
    assert torch.equal(to_torch(assemble("t", shape, chunks_of(whole, boxes))), whole)


@pytest.mark.parametrize(
    "boxes",
    [
        [],
        [[(0, 3), (0, 4)]],
        [[(0, 4), (0, 4)], [(0, 4), (0, 4)]],
        [[(0, 2), (0, 4)], [(1, 3), (0, 4)]],
        [[(0, 4), (0, 2)], [(0, 4), (1, 3)]],
        [[(0, 2), (0, 4)], [(2, 5), (0, 4)]],
    ],
)
def test_a_gap_an_overlap_or_an_overhang_is_refused(boxes):
    with pytest.raises(CheckpointError, match=r"layer.weight: expected chunks that cover its shape \[4, 4\]"):
        assemble("layer.weight", (4, 4), chunks_of(torch.randn(5, 4), boxes))
