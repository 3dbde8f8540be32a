"""Real PEFT and the real Trainer tune a hybrid that has every mixer."""

from typing import get_args

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch.testing import assert_close
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    DataCollatorWithFlattening,
    Trainer,
    TrainingArguments,
)

import blockport
from blockport.model.config import MixerConfig
from support.hybrids import BLOCKS, VOCABULARY

IDS = torch.randint(1, VOCABULARY, (2, 12), generator=torch.Generator().manual_seed(0))
CLOSE = {"atol": 1e-4, "rtol": 0}
load = AutoModelForCausalLM.from_pretrained


def trainer(model, folder, rows, collator=None, **options):
    options = {"max_steps": 3, "learning_rate": 0.01, "save_strategy": "no", "disable_tqdm": True, **options}
    arguments = TrainingArguments(str(folder), use_cpu=True, report_to=[], **options)
    return Trainer(model, arguments, train_dataset=rows, data_collator=collator)


def gradients(model, **inputs):
    model.zero_grad()
    model(**inputs).loss.backward()
    return {name: each.grad for name, each in model.named_parameters() if each.requires_grad}


def test_the_hybrid_has_every_mixer():
    assert set(BLOCKS) == {get_args(kind.model_fields["type"].annotation)[0] for kind in MixerConfig.built_in.values()}


@pytest.mark.parametrize(
    ("targets", "tuned_tensors"),
    [
        ({"target_modules": "all-linear"}, None),
        pytest.param(
            {"target_modules": ["router", "layer_2", "in_proj.x", "lm_head", "embed_tokens"]},
            34,
            marks=pytest.mark.slow,
        ),
        pytest.param({"target_modules": ["dt_proj"], "lora_bias": True}, 6, marks=pytest.mark.slow),
        pytest.param(
            {"target_parameters": ["decoder.1.mlp.layer_1.weight", "routed.layer_2.weight"]}, 4, marks=pytest.mark.slow
        ),
    ],
    ids=["all-linear", "named", "with-biases", "each-expert"],
)
def test_every_adapter_takes_part_and_merges_into_a_native_checkpoint(hybrid, tmp_path, targets, tuned_tensors):
    torch.manual_seed(0)
    model = get_peft_model(load(hybrid), LoraConfig(r=2, lora_alpha=1, task_type="CAUSAL_LM", **targets))
    before, found = model(IDS).logits, gradients(model, input_ids=IDS, labels=IDS)
    matrices = [name for name in blockport.load(hybrid).state_dict() if name.endswith(".weight")]
    assert len(found) == (tuned_tensors or 2 * sum("norm" not in name and "conv" not in name for name in matrices))
    with torch.no_grad():
        for name in found:
            model.get_parameter(name).normal_(std=0.3)
    assert [name for name, grad in gradients(model, input_ids=IDS, labels=IDS).items() if not grad.any()] == []
    tuned = model(IDS).logits
    assert (tuned - before).abs().max() > 0.01
    with model.disable_adapter():
        assert_close(model(IDS).logits, before, **CLOSE)
    merged = model.merge_and_unload()
    assert_close(merged.language_model(IDS), tuned, **CLOSE)
    merged.save_pretrained(tmp_path)
    assert_close(blockport.load(tmp_path)(IDS), tuned, **CLOSE)


def test_trainer_tunes_lora_on_packed_rows_with_checkpointing(hybrid, tmp_path):
    model = get_peft_model(load(hybrid), LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM"))
    before, rows = model(IDS, labels=IDS).loss, [{"input_ids": row} for row in IDS.tolist()]
    trainer(model, tmp_path, rows, DataCollatorWithFlattening(), gradient_checkpointing=True).train()
    after = model.eval()(IDS, labels=IDS).loss
    assert after < before - 0.1
    model.save_pretrained(tmp_path / "adapter")
    assert_close(PeftModel.from_pretrained(load(hybrid), tmp_path / "adapter")(IDS, labels=IDS).loss, after)


def test_trainer_resumes_from_its_checkpoint(small, tmp_path):
    rows, whole, resumed = [{"input_ids": row, "labels": row} for row in IDS], load(small), load(small)
    trainer(whole, tmp_path, rows, save_strategy="steps", save_steps=2).train()
    trainer(resumed, tmp_path, rows).train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_close(resumed.state_dict(), whole.state_dict())
    assert_close(blockport.load(tmp_path / "checkpoint-3")(IDS), whole.eval()(IDS).logits)


def test_an_output_matrix_that_was_tuned_alone_is_saved_untied(small, tmp_path):
    model = get_peft_model(load(small), LoraConfig(target_modules=["query"], modules_to_save=["lm_head"]))
    model.lm_head.modules_to_save["default"].weight.data.mul_(2)
    tuned = model(IDS).logits
    model.merge_and_unload().save_pretrained(tmp_path)
    assert_close(blockport.load(tmp_path)(IDS), tuned)


def test_a_classifier_learns_with_lora_and_loads_again(small, tmp_path):
    base = AutoModelForSequenceClassification.from_pretrained(small, id2label={0: "no", 1: "yes", 2: "maybe"})
    model = get_peft_model(base, LoraConfig(r=2, target_modules="all-linear", task_type="SEQ_CLS"))
    rows = [{"input_ids": row, "labels": label} for row, label in zip(IDS, (2, 0), strict=True)]
    trainer(model, tmp_path, rows, max_steps=6, learning_rate=0.05).train()
    logits = model.eval()(IDS).logits
    assert logits.argmax(1).tolist() == [2, 0]
    model.merge_and_unload().save_pretrained(tmp_path / "saved")
    again = AutoModelForSequenceClassification.from_pretrained(tmp_path / "saved")
    assert_close(again(IDS).logits, logits, **CLOSE)
    assert again.config.id2label[2] == "maybe"
    report = blockport.convert(tmp_path / "saved", tmp_path / "plain", to="blockport")
    assert [item.name for item in report.dropped] == ["score.weight"]


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_runs_blocks_again_and_keeps_the_gradients(hybrid, reentrant):
    model, runs = load(hybrid).train(), []
    inputs = {"input_ids": IDS, "labels": IDS, "position_ids": torch.arange(12)[None] % 7}
    expected = gradients(model, **inputs)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.decoder["3"].register_forward_pre_hook(lambda *_: runs.append(1))
    assert_close(gradients(model, **inputs, use_cache=True), expected)
    assert len(runs) == 2


def test_packed_sequences_train_as_if_each_were_alone(hybrid):
    model, lengths = load(hybrid).double().train(), [[3, 1, 7, 1], [4, 6]]
    positions = torch.tensor([[0, 1, 2, 0, 0, 1, 2, 3, 4, 5, 6, 0], [0, 0, 1, 2, 3, 0, 1, 2, 3, 4, 5, 0]])
    mask = torch.tensor([[1] * 12, [0] + [1] * 10 + [0]])
    pieces = [piece[None] for row in (0, 1) for piece in IDS[row][mask[row] == 1].split(lengths[row])]
    count = sum(piece.numel() - 1 for piece in pieces)
    alone = [model(piece, labels=piece, num_items_in_batch=count) for piece in pieces]
    packed = model(IDS, mask, IDS.masked_fill(mask == 0, -100), position_ids=positions)
    assert_close(packed.logits[mask == 1], torch.cat([each.logits[0] for each in alone]))
    losses = packed.loss, sum(each.loss for each in alone)
    assert_close(*losses)
    assert_close(*(torch.autograd.grad(loss, list(model.parameters())) for loss in losses), atol=1e-5, rtol=0)
