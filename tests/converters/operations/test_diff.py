"""`diff` finds and measures real differences, and tells them from two ways of storing one model."""

import random
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import blockport
from support.checkpoints import EXAMPLE, fixture
from support.editing import copy, edit_config, edit_tensors, perturbed, stored
from support.random_configs import random_config

WEIGHT = "layers.2.mlp.layer_1.weight/weights"
NORM = {"type": "rms_norm"}


def llama(block=None, mixer=None, **changes):
    attention = {"type": "attention", "heads": 2, "rotary": {"type": "default"}, **(mixer or {})}
    body = {"mixer": attention, "mlp": {"intermediate_size": 24, "gated": True}, "normalization": NORM}
    config = {"hidden_size": 16, "embeddings": {"vocab_size": 48}, "add_linear_biases": False, "num_blocks": 2}
    return config | {"blocks": {"main": body | (block or {})}, "head": {"normalization": NORM}} | changes


def with_weights_of(source, config, folder):
    """A native checkpoint with this config, which takes from the source each tensor that has the same shape."""
    (file,) = perturbed(config, folder, seed=1).glob("*.safetensors")
    known = stored(source)
    save_file({k: known[k] if k in known and known[k].shape == v.shape else v for k, v in stored(folder).items()}, file)
    return folder


def settings(report, kind):
    return {each.setting: (each.first, each.second, each.blocks) for each in report.settings if each.kind == kind}


def kinds(report):
    return {each.name: each.kind for each in report.tensors}


def test_the_size_of_a_difference_is_what_torch_computes(tmp_path):
    with edit_tensors(copy(EXAMPLE, tmp_path / "other")) as tensors:
        before = tensors[WEIGHT].double()
        tensors[WEIGHT][3:5] *= 0.5
        after = tensors[WEIGHT].double()
    with edit_config(tmp_path / "other") as config:
        config["transformer"]["rotary"]["theta"] = 900

    report = blockport.diff(EXAMPLE, tmp_path / "other")

    assert report.differs
    assert settings(report, "changed") == {"mixer.rotary.theta": (300, 900, [1])}
    (tensor,), (block,) = report.tensors, report.blocks
    assert (tensor.name, tensor.block, tensor.kind) == ("decoder.1.mlp.layer_1.weight", 1, "changed")
    assert (tensor.changed, tensor.values) == (before[3:5].numel(), before.numel())
    error = (before - after).norm()
    assert tensor.max_error == block.max_error == float((before - after).abs().max())
    assert tensor.relative_error == pytest.approx(float(error / before.norm()))
    whole = torch.cat([each.flatten() for name, each in stored(EXAMPLE).items() if name.startswith("layers.2.")])
    assert (block.block, block.differing) == (1, 1)
    assert block.relative_error == pytest.approx(float(error / whole.double().norm()))


def test_one_flipped_bit_and_a_nan_are_differences_and_equal_nans_are_not(tmp_path):
    with edit_tensors(copy(EXAMPLE, tmp_path / "nan")) as tensors:
        tensors[WEIGHT][0, 0] = torch.nan
    with edit_tensors(copy(tmp_path / "nan", tmp_path / "bit")) as tensors:
        tensors[WEIGHT].view(torch.uint8)[1, 0] ^= 1
    (nan,) = blockport.diff(EXAMPLE, tmp_path / "nan").tensors
    (bit,) = blockport.diff(tmp_path / "nan", tmp_path / "bit").tensors
    assert (nan.changed, nan.max_error, nan.relative_error) == (1, None, None)
    assert (bit.kind, bit.changed) == ("changed", 1)
    assert 0 < bit.relative_error < 1e-3
    assert not blockport.diff(tmp_path / "nan", tmp_path / "nan").differs


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_a_conversion_is_the_same_model_as_its_source(seed, tmp_path):
    source = perturbed(random_config(random.Random(seed)), tmp_path / "source")
    fits = blockport.inspect(source).targets
    for target in ("fast-llm", "fast-llm-0.3", "fast-llm-0.2-split", "hf"):
        if fits[target].fits:
            blockport.convert(source, tmp_path / target, to=target)
            report = blockport.diff(source, tmp_path / target)
            assert not report.differs, (target, settings(report, "changed"), kinds(report))


FOLDABLE = {
    "head.logits_scale_factor": llama(head={"normalization": NORM, "logits_scale_factor": 0.3}),
    "embeddings.embedding_scale": llama(
        embeddings={"vocab_size": 48, "embedding_scale": 3}, tied_embedding_weight=True
    ),
    "residual_scale": llama({"residual_scale": 0.7}),
    "mixer.softmax_scale": llama(mixer={"softmax_scale": 0.2}),
    "pre_mlp_normalization.zero_centered": llama({"normalization": NORM | {"zero_centered": True}}),
}


@pytest.mark.parametrize("setting", FOLDABLE)
def test_a_folded_setting_is_called_that_but_a_dropped_one_is_a_change(setting, tmp_path):
    source = perturbed(FOLDABLE[setting], tmp_path / "source")
    blockport.convert(source, tmp_path / "folded", to="hf:llama")
    blockport.convert(source, tmp_path / "narrow", to="hf:llama", dtype="bfloat16")
    tied = FOLDABLE[setting].get("tied_embedding_weight", False)
    dropped = with_weights_of(source, llama(tied_embedding_weight=tied), tmp_path / "dropped")

    for report in (blockport.diff(source, tmp_path / "folded"), blockport.diff(tmp_path / "folded", source)):
        assert not report.differs
        assert setting in settings(report, "folded")
        assert set(kinds(report).values()) == {"folded"}
    report = blockport.diff(source, tmp_path / "narrow")
    assert setting in settings(report, "folded")
    assert report.verdict.startswith("The two differ only by rounding")
    report = blockport.diff(source, dropped)
    assert setting in settings(report, "changed")
    assert (report.differs, report.tensors) == (True, [])


def test_a_fold_does_not_hide_a_change_of_the_tensor_that_absorbed_it(tmp_path):
    source = perturbed(FOLDABLE["head.logits_scale_factor"], tmp_path / "source")
    blockport.convert(source, tmp_path / "out", to="fast-llm")
    with edit_tensors(tmp_path / "out") as tensors:
        tensors["head.final_norm.weight/weights"][2] += 1e-4
    report = blockport.diff(source, tmp_path / "out")
    (tensor,) = report.tensors
    assert (tensor.kind, tensor.changed, tensor.max_error) == ("changed", 1, pytest.approx(1e-4, rel=0.01))


def test_a_narrower_type_is_rounding_and_a_wider_one_no_difference(tmp_path):
    source = perturbed(llama(), tmp_path / "source")
    blockport.convert(source, tmp_path / "narrow", to="fast-llm", dtype="float16")
    blockport.convert(tmp_path / "narrow", tmp_path / "wide", to="hf", dtype="float32")
    report = blockport.diff(source, tmp_path / "narrow")
    assert (report.differs, set(kinds(report).values())) == (True, {"rounded"})
    report = blockport.diff(tmp_path / "narrow", tmp_path / "wide")
    assert (report.differs, set(kinds(report).values())) == (False, {"retyped"})
    with edit_tensors(tmp_path / "narrow") as tensors:
        tensors["head.final_norm.weight/weights"].view(torch.int16)[0] += 1
    assert kinds(blockport.diff(source, tmp_path / "narrow"))["head.final_norm.weight"] == "changed"


def test_other_depths_shapes_and_mixers(tmp_path):
    source = perturbed(llama(), tmp_path / "source")
    other = llama({"mlp": {"intermediate_size": 8, "gated": True}}, num_blocks=3, embeddings={"vocab_size": 64})
    report = blockport.diff(source, with_weights_of(source, other, tmp_path / "other"))

    changed = settings(report, "changed")
    assert (changed["num_blocks"], changed["mlp.intermediate_size"]) == ((2, 3, []), (24, 8, [0, 1]))
    assert changed["mixer"] == (None, "attention", [2])
    found = kinds(report)
    assert (found["decoder.1.mlp.layer_1.weight"], found["decoder.2.mixer.query.weight"]) == ("shape", "only_second")
    assert "decoder.1.mixer.query.weight" not in found
    assert (report.tensors[0].shapes, report.tensors[0].values) == (([48, 16], [64, 16]), 48 * 16)
    assert settings(blockport.diff(source, EXAMPLE), "changed")["mixer.type"] == ("attention", "mamba_2", [0])


def test_a_bias_on_one_side_is_a_difference_unless_it_is_zero(tmp_path):
    source = perturbed(llama(), tmp_path / "source")
    other = with_weights_of(source, llama(mixer={"dense_layer": {"bias": {"enabled": True}}}), tmp_path / "other")
    assert "mixer.dense_layer.bias.enabled" in settings(blockport.diff(source, other), "changed")
    (file,) = other.glob("*.safetensors")
    save_file({name: each * (not name.endswith("bias")) for name, each in stored(other).items()}, file)
    report = blockport.diff(source, other)
    assert (report.differs, set(kinds(report).values())) == (False, {"inert"})


def test_a_sublayer_with_an_output_of_zero_is_inert_unless_a_later_norm_adds_a_bias(tmp_path):
    source = perturbed(llama(), tmp_path / "source")
    extra = {"mlp": {"intermediate_size": 8}, "post_mlp_normalization": {"type": "layer_norm"}}
    config = llama(num_blocks=3, block_pattern=["main", "main", "extra"])
    other = with_weights_of(source, config | {"blocks": config["blocks"] | {"extra": extra}}, tmp_path / "other")
    (file,) = other.glob("*.safetensors")
    for zeroed, differs in (("decoder.2.mlp.layer_2.weight", True), ("decoder.2.post_mlp_norm.bias", False)):
        save_file({name: each * (name != zeroed) for name, each in stored(other).items()}, file)
        assert blockport.diff(source, other).differs == differs


def test_a_tie_is_a_change_if_the_output_matrix_changes_with_it(tmp_path):
    source = perturbed(llama(), tmp_path / "source")
    tied = with_weights_of(source, llama(tied_embedding_weight=True), tmp_path / "tied")
    assert list(settings(blockport.diff(source, tied), "changed")) == ["tied_embedding_weight"]


def test_adam_moments_are_compared_if_both_have_them(tmp_path):
    source = fixture("legacy/with_optimizer").checkpoint
    blockport.convert(source, tmp_path / "bare", to="fast-llm-0.3")
    report = blockport.diff(source, tmp_path / "bare")
    assert not report.differs
    assert "only the first checkpoint has them" in report.notes[0]
    blockport.convert(source, tmp_path / "kept", to="fast-llm-0.3", keep_optimizer=True)
    with edit_tensors(tmp_path / "kept") as tensors:
        tensors["layers.1.norm_1.weight/exp_avgs"].zero_()
    assert kinds(blockport.diff(source, tmp_path / "kept")) == {"decoder.0.norm_1.weight/exp_avgs": "changed"}


def test_the_command_needs_no_torch_and_exits_with_1_on_a_difference(tmp_path):
    def run(*arguments):
        script = "import sys; sys.modules['torch'] = None; import blockport.__main__"
        return subprocess.run([sys.executable, "-c", script, "diff", *arguments], capture_output=True, text=True)

    source = fixture("legacy/logits_scale").checkpoint
    blockport.convert(source, tmp_path / "out", to="fast-llm")
    same, other = run(source, tmp_path / "out"), run(source, EXAMPLE)
    assert (same.returncode, same.stderr, other.returncode, other.stderr) == (0, "", 1, "")
    assert "folded into the weights" in same.stdout
    assert "attention -> mamba_2 in block 0" in other.stdout
