"""Parity runs mixers that stand side by side together, and gives an input block its embeddings and adapters."""

import pytest
import torch

import blockport

ATTENTION = {"type": "attention", "heads": 2, "rotary": {"type": "default"}}
CONVOLUTION = {"type": "gated_convolution"}
SSD = {"type": "ssd", "state_size": 4, "head_size": 8}
INPUT_BLOCK = {
    "mixer": ATTENTION,
    "mlp": {"intermediate_size": 20, "gated": True},
    "reads_embeddings": True,
    "share_weights": True,
    "adapted_layers": ["key", "layer_1"],
}
WINDOWS = {"near": {**ATTENTION, "window_size": 4}, "far": {**ATTENTION, "window_size": 200}}
BLOCKS = {
    "fed": {"mixer": CONVOLUTION, "input_block": INPUT_BLOCK, "mlp": {"intermediate_size": 20, "gated": True}},
    "both": {"mixer": {"type": "parallel", "mixers": {"ssd": SSD, **WINDOWS}}},
}
FAULTS = {
    "a gate of the convolution": ({2}, "decoder.2.mixer.in_proj.c.weight"),
    "one of the parallel mixers": ({1}, "decoder.1.mixer.mixers.ssd.in_proj.x.weight"),
    "the adapter of one use": ({2}, "decoder.2.input_block.adapters.key.up.weight"),
    "the stream and the embeddings swapped": ({0, 2}, "decoder.0.input_block.body.norm_1.weight"),
    "the longer of two windows": ({1}, {"blocks.both.mixer.mixers.far.window_size": 201}),
    "a multiplier": ({1}, {"blocks.both.mixer.mixers.ssd.b_layer.output_multiplier": 1.01}),
    "the input block's rotary base": ({0, 2}, {"blocks.fed.input_block.mixer.rotary.theta": 10001.0}),
}


@pytest.fixture(scope="module")
def source(factory):
    return factory.make(BLOCKS, num_blocks=3)


def test_a_cast_and_the_kernels_pass(factory, source):
    report = blockport.verify(source, factory.alter(source, dtype=torch.bfloat16), kernels=True)
    assert report.verified
    assert report.checks["kernels"].status == "passed"
    assert "inactive" not in report.checks["logits"].inputs


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_caught_and_placed(factory, source, name):
    blocks, fault = FAULTS[name]

    def swap_halves(weights):
        weights[fault] = weights[fault].roll(len(weights[fault]) // 2, 0)

    wrong = factory.alter(source, settings=fault) if isinstance(fault, dict) else factory.alter(source, swap_halves)
    check = blockport.verify(source, wrong).checks["logits"]
    assert (check.status, check.sublayer) == ("failed", "mixer")
    assert {block.block for block in check.blocks if not block.passed} == blocks
    assert (check.tensors, len(check.settings)) == (([], 1) if isinstance(fault, dict) else ([fault], 0))
