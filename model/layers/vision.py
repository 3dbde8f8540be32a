"""The vision encoder runs all images as one packed row of patches, whose mixers get each image by itself."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from blockport.errors import UsageError
from blockport.model.config.section import known
from blockport.model.config.vision import CHANNELS, PatchEmbeddingsConfig, PatchMergerConfig, VisionEncoderConfig
from blockport.model.context import Context
from blockport.model.kernels import Backend
from blockport.model.kernels.functions import upcast
from blockport.model.layers.mlp import MLP
from blockport.model.layers.normalization import normalize, optional_norm
from blockport.model.packing import Packing

ImageSizes = Tensor | Sequence[Sequence[int]]
Shape = tuple[int, int]


class Images(NamedTuple):
    """These are the two arguments in which a caller gives images, if there are any."""

    pixel_values: Tensor | None = None
    image_sizes: ImageSizes | None = None

    def unpadded(self) -> list[Tensor]:
        """Check both arguments, and return each image at its own size: [3, height, width]."""
        pixels = self.pixel_values
        if not isinstance(pixels, Tensor) or pixels.dim() != 4 or pixels.size(1) != CHANNELS:
            found = list(pixels.shape) if isinstance(pixels, Tensor) else type(pixels).__name__
            raise UsageError(
                f"pixel_values must be a tensor of shape [image, {CHANNELS}, height, width], found {found}. "
                "Pad the images to one size, stack them, and give their own sizes in image_sizes."
            )
        if not pixels.is_floating_point():
            raise UsageError(
                f"pixel_values must hold normalised floats, found {pixels.dtype}. "
                "Apply the config's vision_encoder.normalization, as an image processor does."
            )
        if self.image_sizes is None:
            return list(pixels)
        sizes = self.image_sizes.tolist() if isinstance(self.image_sizes, Tensor) else self.image_sizes
        height, width = pixels.shape[2:]
        try:
            pairs = zip(pixels, sizes, strict=True)
            images = [image[:, :h, :w] for image, (h, w) in pairs if 0 < h <= height and 0 < w <= width]
        except (TypeError, ValueError):
            images = []
        if len(images) != len(pixels):
            raise UsageError(
                f"image_sizes must hold a height of at most {height} and a width of at most {width} for each of the "
                f"{len(pixels)} images, found {sizes!r:.80}. Give each image's size in pixels, before its padding."
            )
        return images


class ImageFeatures(NamedTuple):
    places: Tensor
    """This is true at the image tokens: [batch, time]."""
    vectors: Tensor
    """There is one for each of those places, in order: [place, hidden]."""


def _squares(image: Tensor, height: int, width: int) -> Tensor:
    """Cut [channel, y, x] into [row, column, value]. What completes no square at the far edges is left out."""
    rows, columns = image.size(1) // height, image.size(2) // width
    whole = image[:, : rows * height, : columns * width].reshape(len(image), rows, height, columns, width)
    return whole.permute(1, 3, 0, 2, 4).flatten(2)


def cut_into_patches(images: Sequence[Tensor], config: PatchEmbeddingsConfig) -> tuple[Tensor, list[Shape]]:
    """Return the patches of all images as one row, [1, patch, value], and each image's rows and columns."""
    grids = [_squares(image, config.patch_height, config.patch_width) for image in images]
    return torch.cat([grid.flatten(0, 1) for grid in grids])[None], [(grid.size(0), grid.size(1)) for grid in grids]


def patch_context(shapes: Sequence[Shape], kernels: Backend, device: torch.device) -> Context:
    """Make the context for the row of patches of images that have these rows and columns."""
    grid = torch.cat([torch.cartesian_prod(torch.arange(rows), torch.arange(columns)) for rows, columns in shapes])
    positions = torch.cat([torch.arange(rows * columns) for rows, columns in shapes])[None].to(device)
    return Context(positions, kernels, packing=Packing.unpadded(positions), grid=grid[None].to(device))


class PatchEmbeddings(nn.Module):
    def __init__(self, config: PatchEmbeddingsConfig, hidden_size: int) -> None:
        super().__init__()
        self.config = config
        self.patch_embeddings = config.patch_embeddings.get_layer(config.patch_size, hidden_size)
        self.normalization = optional_norm(config.normalization, hidden_size)

    def forward(self, patches: Tensor) -> Tensor:
        hidden = normalize(self.normalization, self.patch_embeddings(patches))
        return upcast(hidden) if self.config.full_precision_residual else hidden


class PatchMerger(nn.Module):
    def __init__(self, config: PatchMergerConfig, hidden_size: int) -> None:
        super().__init__()
        self.size = config.size
        self.normalization = optional_norm(config.normalization, hidden_size)
        self.merging_layer = config.merging_layer.get_layer(hidden_size * config.size**2, hidden_size)

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        # An image's last patch has its last row and column.
        shapes = (known(context.grid)[known(context.packing).starts.roll(-1, 1)] + 1).tolist()
        images = torch.split(normalize(self.normalization, hidden)[0], [rows * columns for rows, columns in shapes])
        grids = (image.T.reshape(-1, *shape) for image, shape in zip(images, shapes, strict=True))
        squares = torch.cat([_squares(grid, self.size, self.size).flatten(0, 1) for grid in grids])
        return self.merging_layer(squares[None])


class VisionEncoder(nn.Module):
    def __init__(self, config: VisionEncoderConfig, output_size: int) -> None:
        super().__init__()
        self.config, size = config, config.hidden_size
        self.embeddings = config.embeddings.freeze_if_unscaled(PatchEmbeddings(config.embeddings, size))
        self.uses = config.uses("")
        # A shared block is registered once, at its first position.
        self.encoder = nn.ModuleDict(
            {str(use.index): use.config.get_layer(size) for use in self.uses if use.owner == use.path}
        )
        self.merger = config.merger.freeze_if_unscaled(PatchMerger(config.merger, size)) if config.merger else None
        self.adapter = config.adapter.freeze_if_unscaled(MLP(config.adapter, size, output_size))

    def forward(self, images: Sequence[Tensor], text: Context) -> Tensor:
        """Return the features of these images, each [3, height, width], in order: [token, output]."""
        patches, shapes = cut_into_patches(images, self.config.embeddings)
        hidden = self.embeddings(patches.to(text.positions.device))
        context = replace(patch_context(shapes, text.kernels, hidden.device), losses=text.losses)
        for use in self.uses:
            hidden = self.get_submodule(use.owner)(hidden, context.enter(f"vision_encoder.{use.path}", None))
        features: Tensor = self.adapter(hidden if self.merger is None else self.merger(hidden, context), context)
        return features[0]


def find_image_tokens(
    config: VisionEncoderConfig, unpadded: Sequence[Tensor], input_ids: Tensor, mask: Tensor | None = None
) -> Tensor:
    """Mark the image tokens, and check that there are as many as these images need."""
    counts = [config.count_tokens(image.size(1), image.size(2)) for image in unpadded]
    if 0 in counts:
        _, height, width = unpadded[counts.index(0)].shape
        raise UsageError(f"An image of {height} by {width} pixels is too small to give one token. Enlarge it.")
    places = input_ids == config.image_token
    if mask is not None:
        places = places & mask
    if (found := int(places.sum())) != sum(counts):
        raise UsageError(
            f"The images need {sum(counts)} image tokens ({counts!s:.80}), but input_ids has id {config.image_token} "
            f"{found} times. Repeat that id as often as each image needs, as the model's processor does."
        )
    return places


def encode_images(
    encoder: VisionEncoder | None, images: Images, input_ids: Tensor, context: Context
) -> tuple[Tensor, ImageFeatures | None]:
    """Return the ids with 0 for each image token, which need not be in the vocabulary, and what goes there.

    Without images, that token is a word like any other. With a cache, pass the images only beside their tokens.
    """
    if images.pixel_values is None:
        if images.image_sizes is not None:
            raise UsageError("image_sizes was given without pixel_values. Pass both, or neither.")
        return input_ids, None
    if encoder is None:
        raise UsageError("This model has no vision encoder, so it cannot read pixel_values. Call it with text alone.")
    unpadded = images.unpadded()
    places = find_image_tokens(encoder.config, unpadded, input_ids, context.mask)
    if not unpadded:
        return input_ids, None
    return input_ids.masked_fill(places, 0), ImageFeatures(places, encoder(unpadded, context))
