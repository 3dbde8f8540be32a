"""Making altered copies of checkpoints, and reading results, with libraries other than blockport."""

import shutil
from contextlib import contextmanager

import torch
import yaml
from safetensors.torch import load_file, save_file

import blockport
from support.checkpoints import TOLERANCE


def copy(source, destination):
    shutil.copytree(source, destination, copy_function=shutil.copyfile)
    for folder in (destination, *(path for path in destination.rglob("*") if path.is_dir())):
        folder.chmod(0o755)
    return destination


def metadata(folder):
    return yaml.safe_load((folder / "metadata.yaml").read_text())


def base_model(folder):
    return metadata(folder)["config"]["base_model"]


@contextmanager
def edit_metadata(folder):
    document = metadata(folder)
    yield document
    (folder / "metadata.yaml").write_text(yaml.safe_dump(document, sort_keys=False))


@contextmanager
def edit_config(folder):
    with edit_metadata(folder) as document:
        yield document["config"]["base_model"]


@contextmanager
def edit_tensors(folder):
    """The one weight file of a `fast_llm` checkpoint. The index follows."""
    tensors = stored(folder)
    yield tensors
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model_0.safetensors")
    with edit_metadata(folder) as document:
        document["metadata"]["state_index"] = dict.fromkeys(tensors, "model_0.safetensors")


def stored(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {name: tensor.clone() for path in files for name, tensor in load_file(path).items()}


def assert_same_bits(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        assert (tensor.dtype, tensor.shape) == (theirs[name].dtype, theirs[name].shape), name
        assert torch.equal(tensor.flatten().view(torch.uint8), theirs[name].flatten().view(torch.uint8)), name


def images_of(recorded):
    return {name: recorded[name] for name in ("pixel_values", "image_sizes") if name in recorded}


def logits(folder, input_ids, images=None, **options):
    with torch.no_grad():
        return blockport.load(folder, **options).all_heads(input_ids, **images or {})


def error_against(folder, expected_file, key="logits", **options):
    """The largest difference from the recorded logits, over every head that was recorded."""
    expected = load_file(expected_file)
    ours = logits(folder, expected["input_ids"], images_of(expected), **options)
    pairs = [(ours[:, :, 0], expected[key])]
    pairs += [(ours[:, :, head], expected[f"logits_{head}"]) for head in (1, 2) if f"logits_{head}" in expected]
    pairs += [(ours, expected["logits_all_heads"])] if "logits_all_heads" in expected else []
    return max(float((a - b).abs().max()) for a, b in pairs)


def assert_recorded(folder, expected_file, **options):
    assert error_against(folder, expected_file, **options) < TOLERANCE


def assert_same_logits(first, second, **options):
    input_ids = torch.randint(0, 48, (2, 19), generator=torch.Generator().manual_seed(0))
    expected = logits(first, input_ids, **options)
    assert expected.std() > 0.05
    assert (logits(second, input_ids) - expected).abs().max() < TOLERANCE


def perturbed(config, folder, seed=0, dtype=torch.float32):
    """A native checkpoint in which every parameter, norms and biases too, is large enough to matter."""
    torch.manual_seed(seed)
    model = blockport.ModelConfig.parse(config).get_layer()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.15 * torch.randn_like(parameter))
    blockport.save(model.to(dtype), folder)
    return folder
