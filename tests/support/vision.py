"""Small vision-language models, and inputs for them."""

from pathlib import Path

import torch

from support.checkpoints import FIXTURES, ROOT, Fixture
from support.editing import perturbed

IMAGE_TOKEN = 47
SIZES = [(8, 18), (17, 6), (8, 18)]
"""Two images are alike in size, and no width is a whole number of patches or merged squares."""
_SHARED = ROOT.parent / "shared" / "fixtures-vision"


def vision_config(**encoder):
    norm = {"type": "rms_norm"}
    mixer = {"type": "attention", "heads": 2, "head_groups": 1, "head_size": 8}
    mlp = {"intermediate_size": 12, "gated": True}
    seeing = {**mixer, "causal": False, "rotary": {"type": "default_2d", "theta": 50.0}}
    return {
        "hidden_size": 16,
        "embeddings": {"vocab_size": 48},
        "blocks": {"text": {"mixer": {**mixer, "rotary": {"type": "default"}}, "mlp": mlp, "normalization": norm}},
        "num_blocks": 2,
        "head": {"normalization": norm},
        "vision_encoder": {
            "hidden_size": 12,
            "embeddings": {"patch_height": 4, "patch_width": 2, "normalization": norm},
            "blocks": {"image": {"mixer": seeing, "mlp": mlp, "normalization": norm}},
            "num_blocks": 2,
            "adapter": {"intermediate_size": 10},
            "image_token_index": IMAGE_TOKEN,
            **encoder,
        },
    }


def write_vision(folder, **encoder):
    return perturbed(vision_config(**encoder), folder)


def vision_inputs(config, sizes=SIZES):
    """One row with words around each image. The padding of the images is noise, which must not count."""
    vision, generator = config.vision_encoder, torch.Generator().manual_seed(0)
    row = [1, 2]
    for index, size in enumerate(sizes):
        row += [vision.image_token] * vision.count_tokens(*size) + [3 + index]
    pixels = torch.randn(len(sizes), 3, *map(max, zip(*sizes, strict=True)), generator=generator)
    return {"input_ids": torch.tensor([row]), "pixel_values": pixels, "image_sizes": torch.tensor(sizes)}


def vision_fixtures(*formats):
    """Every vision fixture at hand in one of these formats: the whole set if it is there, or else our sample."""
    places = (FIXTURES.parent / "fixtures-vision", _SHARED, ROOT / "tests" / "fixtures-vision")
    found = [VisionFixture(str(path.parent)) for path in sorted(next(filter(Path.is_dir, places)).glob("*/about.json"))]
    return [each for each in found if each.about["format"] in formats]


class VisionFixture(Fixture):
    def __str__(self):
        return self.folder.name


def save_theirs(folder, kind, text, tower, save_original_format=True, **whole):
    """Save and return a tiny vision-language model of transformers, with weights large enough for each to count."""
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = {**sizes, "num_key_value_heads": 1, "head_dim": 8, "vocab_size": 48, "pad_token_id": 0, **text}
    token = {"image_token_index" if kind in ("llava", "mistral3") else "image_token_id": IMAGE_TOKEN}
    config = transformers.CONFIG_MAPPING[kind](text_config=text, vision_config=sizes | tower, **token, **whole)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.add_(0.2 * torch.randn_like(parameter))
    model.save_pretrained(folder, save_original_format=save_original_format)
    return model
