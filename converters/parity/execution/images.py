"""This module chooses the images that a check shows to a vision encoder, and puts their tokens into a sequence."""

from dataclasses import dataclass

import torch
from torch import Tensor

from blockport.converters.parity.execution.session import Session
from blockport.model.config import VisionEncoderConfig
from blockport.model.config.vision import CHANNELS
from blockport.model.context import Context
from blockport.model.layers.vision import ImageFeatures, Images, cut_into_patches, patch_context

_GRIDS = ((2, 3), (4, 2), (2, 3))
"""These are the images' rows and columns, in tokens. None is square, so that swapped axes show."""


@dataclass(frozen=True)
class ShownImages:
    images: Images
    places: Tensor
    """This is true where their features go among the tokens: [batch, time]."""

    def start(self, config: VisionEncoderConfig, session: Session) -> tuple[Tensor, Context]:
        """Return the encoder's input, and the context in which all its parts run."""
        patches, shapes = cut_into_patches(self.images.unpadded(), config.embeddings)
        return patches.to(session.device, torch.float32), patch_context(shapes, session.backend, session.device)

    def place(self, adapted: Tensor) -> ImageFeatures:
        """Pair the adapter's output with the places where it goes."""
        return ImageFeatures(self.places, adapted[0])


def add_images(words: list[int], config: VisionEncoderConfig, limit: int) -> tuple[list[int], ShownImages | None]:
    """Put an image's tokens after each of the first words. If `limit` leaves no room for that, there are no images."""
    ids = []
    for word, (rows, columns) in zip(words, _GRIDS, strict=False):
        ids += [word, *[config.image_token] * (rows * columns)]
    if len(ids) >= limit or len(words) <= len(_GRIDS):
        return words, None
    ids = (ids + words[len(_GRIDS) :])[:limit]
    token = torch.tensor([config.embeddings.patch_height, config.embeddings.patch_width])
    sizes = torch.tensor(_GRIDS) * token * (config.merger.size if config.merger else 1)
    pixels = torch.randn(len(sizes), CHANNELS, *sizes.amax(0).tolist(), generator=torch.Generator().manual_seed(0))
    return ids, ShownImages(Images(pixels, sizes), torch.tensor([ids]) == config.image_token)
