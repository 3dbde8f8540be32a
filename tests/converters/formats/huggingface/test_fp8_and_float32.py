"""FP8 weights are widened by their scales, and the tensors that transformers keeps in float32 are not narrowed."""

import pytest
import torch
import transformers

import blockport
import blockport.transformers
from blockport.converters.formats.reading import read_checkpoint
from blockport.converters.runtime.weights import from_torch, to_torch
from blockport.converters.tensors.casts import decode
from blockport.converters.tensors.dtypes import FLOAT8_TYPES
from blockport.converters.tensors.evaluate import Evaluator
from support.hub_models import (
    MODELS,
    assert_close,
    assert_same_bits,
    config_of,
    edited,
    logits_of,
    pretrained,
    weights_of,
)

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8, **weights}}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"group_0": group}}


def quantise(source, folder, section, block, ending="_scale_inv", shape=lambda scales: scales):
    """Write the model with its projections in FP8, a block at a time, and return the values that these stand for."""
    exact = weights_of(source)

    def change(tensors):
        for name in [name for name, each in tensors.items() if each.ndim > 1 and "_proj" in name]:
            weight = tensors[name]
            height, width = (size or whole for size, whole in zip(block, weight.shape[-2:], strict=True))
            tops, lefts = range(0, weight.size(-2), height), range(0, weight.size(-1), width)
            narrow, scales = weight.to(torch.float8_e4m3fn), torch.empty(*weight.shape[:-2], len(tops), len(lefts))
            for row, top in enumerate(tops):
                for column, left in enumerate(lefts):
                    part = (..., slice(top, top + height), slice(left, left + width))
                    scale = weight[part].abs().amax((-2, -1), keepdim=True) / 448
                    narrow[part], scales[..., row, column] = (weight[part] / scale).to(narrow.dtype), scale[..., 0, 0]
                    exact[name][part] = narrow[part].float() * scale
            tensors |= {name: narrow, name + ending: shape(scales)}
        return tensors

    return edited(source, folder, tensors=change, quantization_config=section), exact


SCHEMES = {
    "blocks that do not divide the matrix": ({**FP8, "weight_block_size": [16, 32]}, (16, 32)),
    "a scalar": (FP8, (None, None), "_scale", torch.squeeze),
    "channels as a column": ({"quant_method": "fbgemm_fp8"}, (1, None), "_scale"),
    "channels as a vector": (
        compressed(strategy="channel"),
        (1, None),
        "_scale",
        lambda scales: scales[..., 0].clone(),
    ),
    "compressed blocks": (compressed(strategy="block", block_structure=[32, 16]), (32, 16), "_scale"),
}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_kind_of_scale_is_applied(scheme, saved, tmp_path):
    source, exact = quantise(saved("llama").folder, tmp_path / "model", *SCHEMES[scheme])
    blockport.convert(source, tmp_path / "out", to="hf", dtype="bfloat16")
    assert_same_bits(weights_of(tmp_path / "out"), {name: each.bfloat16() for name, each in exact.items()})
    assert "quantization_config" not in config_of(tmp_path / "out")


@pytest.mark.parametrize("scheme", list(SCHEMES)[:3])
def test_stacked_experts_have_scales_of_their_own(scheme, saved, tmp_path):
    saved("mixtral").model.save_pretrained(tmp_path / "stacked", save_original_format=False)
    source, exact = quantise(tmp_path / "stacked", tmp_path / "model", *SCHEMES[scheme])
    assert exact["model.layers.0.mlp.experts.down_proj"].ndim == 3
    blockport.convert(source, tmp_path / "out", to="fast-llm", dtype="float32")
    plain = edited(tmp_path / "stacked", tmp_path / "plain", tensors=lambda _: exact)
    assert_close(logits_of(blockport.load(tmp_path / "out")), logits_of(pretrained(plain)))


def test_transformers_widens_to_the_same_model(saved, tmp_path):
    source, _ = quantise(saved("llama").folder, tmp_path / "model", {**FP8, "weight_block_size": [4, 8]}, (4, 8))
    theirs = pretrained(source, quantization_config=transformers.FineGrainedFP8Config(dequantize=True))
    report = blockport.convert(source, tmp_path / "out", to="hf", dtype="float32", verify=True)
    assert_same_bits(weights_of(tmp_path / "out"), theirs.state_dict())
    assert "The widening from FP8, since no other code ran the source." in report.checks["independent"].not_exercised
    assert blockport.verify(source, tmp_path / "out").verified


@pytest.mark.parametrize("dtype", FLOAT8_TYPES, ids=str)
def test_every_byte_has_the_value_that_torch_gives_it(dtype):
    codes = torch.arange(256, dtype=torch.uint8)
    expected = codes.view(getattr(torch, dtype.name)).float()
    torch.testing.assert_close(torch.from_numpy(decode(codes.numpy(), dtype)), expected, rtol=0, atol=0, equal_nan=True)


def test_any_rectangle_finds_its_scales():
    values, scales = torch.randn(50, 70), torch.rand(4, 8)
    scaled = from_torch("values", values).times_blocks(from_torch("scales", scales), (16, 9))
    expected = values * scales.repeat_interleave(16, 0).repeat_interleave(9, 1)[:50, :70]
    assert torch.equal(to_torch(scaled), expected)
    with Evaluator() as evaluator:
        for row, column, height, width in ((17, 10, 30, 41), (15, 8, 2, 2), (49, 64, 1, 6)):
            found = torch.from_numpy(evaluator.rectangle(scaled.node, row, column, height, width).view("f4"))
            assert torch.equal(found, expected[row : row + height, column : column + width])


def test_fp8_needs_a_dtype_and_leaves_its_other_traces_behind(saved, tmp_path):
    plain, _ = quantise(saved("llama").folder, tmp_path / "plain", None, (None, None), "_scale")
    extra = {f"model.layers.0.self_attn.{name}": torch.ones(()) for name in ("q_proj.input_scale", "k_proj.k_scale")}
    source = edited(plain, tmp_path / "model", tensors=lambda each: each | extra)
    (source / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert blockport.inspect(source).dtypes == ["float32", "float8_e4m3fn"]
    with pytest.raises(blockport.UsageError, match=r"FP8.*--dtype"):
        blockport.convert(source, tmp_path / "out", to="hf")
    report = blockport.convert(source, tmp_path / "out", to="hf", dtype="float16")
    assert {item.name for item in report.dropped} == {*extra, "hf_quant_config.json"}


SCALE = "model.layers.1.mlp.up_proj.weight_scale_inv"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization_config": {"quant_method": "gptq", "bits": 8}}, "only if they are FP8"),
        ({"quantization_config": compressed(type="int")}, "only if they are FP8"),
        ({"quantization_config": {**compressed(), "transform_config": {"config_groups": {}}}}, "only if they are FP8"),
        ({"quantization_config": {**FP8, "weight_block_size": [0, 8]}}, "two positive whole numbers"),
        ({"quantization_config": {**FP8, "weight_block_size": [8, 8]}}, "for each block of a size that the config"),
        ({"tensors": lambda each: {k: v for k, v in each.items() if k != SCALE}}, "up_proj.weight in one of"),
        ({"tensors": lambda each: each | {SCALE: each[SCALE].to(torch.uint8)}}, "found uint8"),
        ({"tensors": lambda each: each | {SCALE.replace("scale_inv", "zero_point"): torch.ones(1)}}, "zero_point"),
    ],
)
def test_other_quantisations_and_wrong_scales_are_refused(changes, message, saved, tmp_path):
    good, _ = quantise(saved("llama").folder, tmp_path / "good", *next(iter(SCHEMES.values())))
    with pytest.raises(blockport.BlockportError, match=message):
        blockport.convert(edited(good, tmp_path / "model", **changes), tmp_path / "out", to="hf", dtype="bfloat16")


def wide_sizes(tensors):
    return sorted(each.numel() for each in tensors.values() if each.dtype == torch.float32)


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("nemotron_h", "kimi_linear") else pytest.param(name, marks=pytest.mark.slow)
        for name in MODELS
        if "/" not in name
    ],
)
def test_the_same_tensors_stay_in_float32_as_in_transformers(name, saved, tmp_path):
    source = saved(name).folder
    theirs = transformers.AutoModelForCausalLM.from_pretrained
    expected = theirs(source, dtype=torch.bfloat16).state_dict()
    blockport.convert(source, tmp_path / "out", to="hf", dtype="bfloat16")
    assert wide_sizes(weights_of(tmp_path / "out")) == wide_sizes(expected)
    if wide_sizes(expected):
        assert_same_bits(theirs(tmp_path / "out").state_dict(), expected)
    blockport.convert(source, tmp_path / "native", to="blockport", dtype="bfloat16")
    assert wide_sizes(weights_of(tmp_path / "native")) == wide_sizes(expected)
    for model in (blockport.load(source, dtype=torch.bfloat16), theirs(tmp_path / "native")):
        assert wide_sizes(model.state_dict()) == wide_sizes(expected)
        assert logits_of(model).isfinite().all()


def test_a_selection_bias_near_20_keeps_its_bits(saved, tmp_path):
    def raise_bias(tensors):
        return {name: each + 20 if name.endswith("correction_bias") else each for name, each in tensors.items()}

    source = edited(saved("nemotron_h").folder, tmp_path / "model", tensors=raise_bias)
    report = blockport.convert(source, tmp_path / "out", to="hf", dtype="bfloat16", verify=True)
    (name,) = (name for name in read_checkpoint(source).stored if name.endswith("correction_bias"))
    assert torch.equal(weights_of(tmp_path / "out")[name], weights_of(source)[name])
    assert report.verified
    assert "in float32, as transformers does" in " ".join(report.notes)
