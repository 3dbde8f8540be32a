"""Faults that converters really make. Each must be caught, and placed where it was planted and nowhere else."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field

import pytest
import torch
from typer.testing import CliRunner

import blockport
from blockport.cli.main import app
from blockport.converters.formats import native
from blockport.converters.formats.reading import read_checkpoint
from blockport.converters.parity.execution.inputs import choose_tokens

RMS = {"type": "rms_norm"}
MLP = {"intermediate_size": 24, "gated": True}
LLAMA3 = {"type": "llama3", "theta": 500000.0, "scale_factor": 8.0}
ATTENTION = {"type": "attention", "heads": 4, "head_groups": 2, "head_size": 6, "rotary": {"type": "default"}}
SSD = {"type": "ssd", "state_size": 4, "head_size": 8, "head_groups": 2, "chunk_size": 32}
BLOCKS = {
    "first": {"mixer": ATTENTION, "mlp": MLP, "normalization": RMS},
    "local": {"mixer": {**ATTENTION, "window_size": 100, "query_norm": RMS}, "mlp": MLP, "normalization": RMS},
    "scan": {"mixer": {"type": "mamba_2", "state_size": 4, "d_xb": 12, "d_inner": 24}},
    "sparse": {"mixer": SSD, "mlp": {**MLP, "type": "moe", "experts": 40, "experts_per_token": 2}},
    "choice": {
        "mixer": {
            "type": "stochastic",
            "mixers": {"main": {**ATTENTION, "heads": 2, "head_size": 32, "rotary": LLAMA3}, "spare": ATTENTION},
        }
    },
    "ahead": {"mlp": MLP},
}
LAYOUT = {"block_pattern": list(BLOCKS)[:-1], "prediction_blocks": ["ahead"]}
WORDS = "embeddings.word_embeddings_weight"


@dataclass(frozen=True)
class Fault:
    block: int | None
    sublayer: str
    tensors: dict[str, Callable] = field(default_factory=dict)
    """For each tensor that goes wrong, its new value from the old one and the whole state dict."""
    settings: dict[str, object] = field(default_factory=dict)

    def plant(self, weights):
        weights.update({name: change(weights[name], weights) for name, change in self.tensors.items()})


def other(name):
    return lambda _, weights: weights[name]


def wrong_row(*index):
    """It takes the values of the row before it."""

    def change(tensor, _):
        tensor = tensor.clone()
        tensor[index] = tensor[(*index[:-1], index[-1] - 1)]
        return tensor

    return change


def interleave(tensor, _):
    return tensor.unflatten(0, (-1, 2, 3)).transpose(1, 2).flatten(0, 2)


def swap_halves(tensor, _):
    return tensor.roll(len(tensor) // 2, 0)


KEY, VALUE, QUERY = (f"decoder.1.mixer.{name}.weight" for name in ("key", "value", "query"))
UNDRAWN = 298
FAULTS = {
    "gate and up swapped": Fault(1, "mlp", {"decoder.1.mlp.layer_1.weight": swap_halves}),
    "gate and up interleaved": Fault(
        0, "mlp", {"decoder.0.mlp.layer_1.weight": lambda x, _: x.view(2, -1, 24).transpose(0, 1).flatten(0, 1)}
    ),
    "keys and values swapped": Fault(1, "mixer", {KEY: other(VALUE), VALUE: other(KEY)}),
    "square matrix not transposed": Fault(1, "mlp", {"decoder.1.mlp.layer_2.weight": lambda x, _: x.T}),
    "rotary layout": Fault(1, "mixer", {QUERY: interleave, KEY: interleave}),
    "rotary base": Fault(1, "mixer", settings={"blocks.local.mixer.rotary.theta": 10001.0}),
    "rotary scaling": Fault(4, "mixer", settings={"blocks.choice.mixer.mixers.main.rotary.scale_factor": 8.1}),
    "window off by one": Fault(1, "mixer", settings={"blocks.local.mixer.window_size": 101}),
    "window dropped": Fault(1, "mixer", settings={"blocks.local.mixer.window_size": None}),
    "softmax scale": Fault(0, "mixer", settings={"blocks.first.mixer.softmax_scale": 0.4}),
    "key heads swapped": Fault(0, "mixer", {"decoder.0.mixer.key.weight": swap_halves}),
    "dt bias counted once": Fault(2, "mixer", {"decoder.2.mixer.dt_proj.bias": lambda x, _: x / 2}),
    "convolution bias dropped": Fault(
        2,
        "mixer",
        {"decoder.2.mixer.convolution.bias": lambda x, _: x},
        {"blocks.scan.mixer.convolution_layer.bias.enabled": False},
    ),
    "convolution taps reversed": Fault(3, "mixer", {"decoder.3.mixer.convolution.weight": lambda x, _: x.flip(2)}),
    "decay not as a logarithm": Fault(2, "mixer", {"decoder.2.mixer.A_log": lambda x, _: x.exp()}),
    "norm on the wrong side of the gate": Fault(3, "mixer", settings={"blocks.sparse.mixer.norm_before_gate": True}),
    "epsilon": Fault(3, "mixer", settings={"blocks.sparse.normalization.epsilon": 1e-6}),
    "epsilon of the final norm": Fault(None, "head", settings={"head.normalization.epsilon": 1e-6}),
    "zero-centred norm read as plain": Fault(1, "mixer", settings={"blocks.local.normalization.zero_centered": True}),
    "activation": Fault(1, "mlp", settings={"blocks.local.mlp.activation": "gelu"}),
    "residual scale invented": Fault(2, "mixer", settings={"blocks.scan.residual_scale": 1.001}),
    "experts out of order": Fault(3, "mlp", {"decoder.3.mlp.layer_2.weight": lambda x, _: x[[*range(38), 39, 38]]}),
    "one wrong row": Fault(1, "mlp", {"decoder.1.mlp.layer_1.weight": wrong_row(30)}),
    "one wrong row of an expert": Fault(3, "mlp", {"decoder.3.mlp.layer_1.weight": wrong_row(17, 5)}),
    "one wrong row of the router": Fault(3, "mlp", {"decoder.3.mlp.router.weight": wrong_row(9)}),
    "one wrong row of the embeddings": Fault(None, "embeddings", {WORDS: wrong_row(UNDRAWN)}),
    "one wrong row of the output": Fault(None, "head", {"head.output_weights": wrong_row(UNDRAWN)}),
    "inactive mixer": Fault(4, "mixer spare", {"decoder.4.mixer.mixers.spare.dense.weight": wrong_row(3)}),
    "extra head": Fault(5, "mlp", {"prediction_blocks.0.mlp.layer_1.weight": swap_halves}),
    "tensor of another block": Fault(1, "mixer", {VALUE: other("decoder.0.mixer.value.weight")}),
    "logit scale invented": Fault(None, "head", settings={"head.logits_scale_factor": 1.001}),
    "not a number": Fault(5, "mlp", {"prediction_blocks.0.mlp.layer_2.bias": lambda x, _: x * torch.nan}),
}


@pytest.fixture(scope="module")
def sources(factory):
    folders = {"large": factory.make(BLOCKS, **LAYOUT), "initial": factory.make(BLOCKS, noise=0, **LAYOUT)}
    assert UNDRAWN not in choose_tokens([read_checkpoint(folders["large"])], windows=False).ids
    return folders


CONDITIONS = pytest.mark.parametrize(
    ("weights", "dtype"), [("large", torch.float32), ("initial", torch.float32), ("initial", torch.bfloat16)], ids=str
)


@CONDITIONS
def test_the_same_steps_without_a_fault_pass(factory, sources, weights, dtype):
    assert blockport.verify(sources[weights], factory.alter(sources[weights], dtype=dtype)).verified


@CONDITIONS
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_caught_and_placed(factory, sources, name, weights, dtype):
    fault, source = FAULTS[name], sources[weights]
    report = blockport.verify(source, factory.alter(source, fault.plant, fault.settings, dtype=dtype))
    check = report.checks["logits"]
    assert (check.status, check.first_block, check.sublayer) == ("failed", fault.block, fault.sublayer)
    assert not report.verified
    assert {block.block for block in check.blocks if not block.passed} == {fault.block} - {None}
    assert set(check.tensors) == set(fault.tensors)
    assert len(check.settings) == len(fault.settings)
    json.dumps(report.model_dump(mode="json"), allow_nan=False)


GATED_AND_LATENT = {
    "gated": {
        "mixer": {**ATTENTION, "output_gate_layer": {}, "query_norm": RMS, "norm_across_heads": True},
        "mlp": {**MLP, "output_gate_layer": {}},
    },
    "delta": {"mixer": {"type": "kda", "heads": 2, "head_dim": 5, "negative_eigenvalues": True}},
    "latent": {
        "mixer": {"type": "latent_attention", "heads": 2, "key_value_rank": 9, "head_size": 6, "rotary": LLAMA3}
    },
}
GATED_AND_LATENT_FAULTS = {
    "gates of two heads swapped": Fault(0, "mixer", {"decoder.0.mixer.output_gate.weight": swap_halves}),
    "gate of an MLP negated": Fault(0, "mlp", {"decoder.0.mlp.output_gate.weight": lambda x, _: -x}),
    "beta not doubled": Fault(1, "mixer", settings={"blocks.delta.mixer.negative_eigenvalues": False}),
    "latent keys and values swapped": Fault(
        2, "mixer", {"decoder.2.mixer.key_value.weight": lambda x, _: x.roll(6, 0)}
    ),
    "latent rotary layout": Fault(2, "mixer", settings={"blocks.latent.mixer.interleaved_rotary": True}),
    "latent rotary scaling": Fault(2, "mixer", settings={"blocks.latent.mixer.rotary.scale_factor": 8.1}),
}


@pytest.mark.parametrize("name", GATED_AND_LATENT_FAULTS)
def test_a_fault_in_a_gate_or_in_latent_attention_is_placed(factory, name):
    fault, source = GATED_AND_LATENT_FAULTS[name], factory.make(GATED_AND_LATENT, noise=0)
    check = blockport.verify(source, factory.alter(source, fault.plant, fault.settings)).checks["logits"]
    assert (check.status, check.first_block, check.sublayer) == ("failed", fault.block, fault.sublayer)
    assert (set(check.tensors), len(check.settings)) == (set(fault.tensors), len(fault.settings))


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_a_faulty_writer_publishes_nothing(sources, tmp_path, monkeypatch, dtype):
    write = native.write

    def faulty(checkpoint):
        tensors = checkpoint.tensors
        return write(checkpoint.replace(tensors={**tensors, KEY: tensors[VALUE], VALUE: tensors[KEY]}))

    monkeypatch.setattr(native, "write", faulty)
    with pytest.raises(blockport.VerificationError, match="block 1"):
        blockport.convert(sources["initial"], tmp_path / "out", to="blockport", verify=True, dtype=dtype)
    command = ["convert", str(sources["initial"]), str(tmp_path / "out"), "--to", "blockport", "--verify", "--json"]
    result = CliRunner().invoke(app, command + (["--dtype", dtype] if dtype else []))
    assert result.exit_code == 1
    assert json.loads(result.stdout)["checks"]["logits"]["first_block"] == 1
    assert not list(tmp_path.iterdir())


def test_the_command_says_where(factory, sources):
    wrong = factory.alter(sources["large"], FAULTS["keys and values swapped"].plant)
    result = CliRunner().invoke(app, ["verify", str(sources["large"]), str(wrong)])
    assert result.exit_code == 1
    assert "block 1 (`local`), mixer" in result.stdout
    assert KEY in result.stdout
