"""What training leaves in a folder: marks on the tensors' names, buffers, and the trainer's state."""

import shutil

import pytest
import torch

import blockport
from support.hub_models import MODELS, assert_same_bits, edited, weights_of

RENAMINGS = {
    "compiled": lambda name: f"_orig_mod.{name}",
    "nested wrappers": lambda name: f"module._orig_mod.module.{name}",
    "wrapped layers": lambda name: name.replace(".1.", ".1._fsdp_wrapped_module._checkpoint_wrapped_module."),
    "compiled body": lambda name: name.replace("model.", "model._orig_mod."),
    "lightning": lambda name: f"model.{name}",
    "peft": lambda name: f"base_model.model.{name.replace('q_proj.', 'q_proj.base_layer.')}",
}


@pytest.mark.parametrize("kind", RENAMINGS)
def test_the_marks_of_wrappers_are_read_through(kind, saved, tmp_path):
    source = saved("llama").folder
    folder = edited(source, tmp_path / "model", tensors=lambda each: {RENAMINGS[kind](k): v for k, v in each.items()})
    report = blockport.convert(folder, tmp_path / "out", to="hf", verify=kind == "compiled")
    assert "training wrapper" in report.notes[0]
    assert_same_bits(weights_of(tmp_path / "out"), weights_of(source))


def test_a_compiled_native_model(saved, tmp_path):
    blockport.convert(saved("llama").folder, native := tmp_path / "native", to="blockport")
    (native / "model.safetensors.index.json").unlink()
    next(native.glob("*.safetensors")).rename(native / "model.safetensors")
    folder = edited(native, tmp_path / "model", tensors=lambda each: {f"_orig_mod.{k}": v for k, v in each.items()})
    blockport.convert(folder, tmp_path / "out", to="hf")
    assert_same_bits(weights_of(tmp_path / "out"), weights_of(saved("llama").folder))


def test_a_tensor_with_and_without_a_mark_is_refused(saved, tmp_path):
    twin = {"module.model.norm.weight": torch.zeros(48)}
    with pytest.raises(blockport.CheckpointError, match=r"both model\.norm\.weight and module\.model\.norm\.weight"):
        blockport.inspect(edited(saved("llama").folder, tmp_path / "model", tensors=lambda each: each | twin))


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("llama", "falcon_mamba", "falcon_h1") else pytest.param(name, marks=pytest.mark.slow)
        for name in MODELS
        if "/" not in name
    ],
)
def test_every_buffer_that_transformers_recomputes_is_left_out(name, saved, tmp_path):
    model = saved(name).model
    buffers = {key: each.clone() for key, each in model.named_buffers() if key not in model.state_dict()}
    buffers |= {f"model.layers.0.rotary_emb.{key}": torch.ones(3) for key in ("cos_cached", "_sin_cached", "freqs_cis")}
    buffers |= {"model.position_ids": torch.arange(9), "model.causal_mask": torch.ones(2, 2, dtype=torch.bool)}
    report = blockport.convert(
        edited(saved(name).folder, tmp_path / "model", tensors=lambda each: each | buffers), tmp_path / "out", to="hf"
    )
    assert buffers.keys() <= {item.name for item in report.dropped}
    assert "which the model computes" in report.notes[0]


def test_training_state_stays_behind_by_name(saved, tmp_path):
    state = [
        *("optimizer_0/.metadata", "optimizer_0/__0_0.distcp", "pytorch_model_fsdp_0/__0_0.distcp"),
        *("global_step40/zero/bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt", "latest", "zero_to_fp32.py"),
        *("resume/__0_0.distcp", "resume/meta.json", "checkpoint-10/trainer_state.json", "trainer_state.json"),
        *("random_states_0.pkl", "custom_checkpoint_0.pkl", "rng_state_3.pth", "scheduler.pt", "training_args.bin"),
    ]
    others = ["eval/results.json", "README.md", "optimizer_notes.md"]
    source = shutil.copytree(saved("llama").folder, tmp_path / "model")
    for name in (*state, *others):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_text("{}")
    report = blockport.convert(source, tmp_path / "out", to="hf")
    assert {item.name for item in report.dropped} == {name.partition("/")[0] for name in state}
    assert {*report.side_files} == {*others, "generation_config.json"}
    assert not any((tmp_path / "out" / item.name).exists() for item in report.dropped)
    assert "Left behind the state of a trainer" in report.notes[0]
