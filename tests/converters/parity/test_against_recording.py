"""`verify --reference` compares a checkpoint with logits that other code recorded."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import blockport
from blockport.converters.parity.execution import forward
from support.checkpoints import EXAMPLE, EXAMPLE_LOGITS, fixtures

IDS = torch.arange(48).view(2, 24)
BLOCK = {"mixer": {"type": "attention", "heads": 4}, "mlp": {"intermediate_size": 20}}


@pytest.fixture
def against(tmp_path):
    def check(source, **tensors):
        save_file({name: tensor.detach().clone().contiguous() for name, tensor in tensors.items()}, tmp_path / "logits")
        return blockport.verify(source, reference=tmp_path / "logits").checks["independent"]

    return check


@pytest.mark.parametrize("fixture", fixtures("fast_llm", "state_dict", "distributed"), ids=str)
def test_every_fixture_matches_its_recording(fixture):
    report = blockport.verify(fixture.checkpoint, reference=fixture.expected)
    assert [check.status for check in report.checks.values()] == ["passed", "skipped", "passed"]
    assert report.checks["independent"].tolerance < 1e-3


@pytest.mark.parametrize("error", [2e-3, torch.nan, torch.inf])
def test_one_wrong_logit_fails(against, monkeypatch, error):
    monkeypatch.setattr(forward, "CHUNK_VALUES", 5000)
    recording = load_file(EXAMPLE_LOGITS)
    assert against(EXAMPLE, **recording).status == "passed"
    recording["logits"][1, 20, -1] += error
    assert against(EXAMPLE, **recording).status == "failed"


def test_extra_heads_are_compared(factory, against):
    source = factory.make({"a": BLOCK}, prediction_blocks=["a", "a"])
    heads = blockport.load(source).all_heads(IDS)
    first = {"input_ids": IDS, "logits": heads[:, :, 0]}
    assert against(source, **first, logits_all_heads=heads).status == "passed"
    assert against(source, **first, logits_all_heads=heads[:, :, [0, 2, 1]]).status == "failed"
    assert "head 1, which was not recorded" in against(source, **first, logits_2=heads[:, :, 2]).not_exercised[0]
    assert against(source, **first, logits_2=heads[:, :, 1]).status == "failed"
    assert "no such prediction head" in against(source, **first, logits_3=heads[:, :, 1]).detail


@pytest.mark.parametrize("widened", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_half_precision_recording_is_recognised(factory, against, dtype, widened):
    source = factory.make({"a": BLOCK}, num_blocks=2, noise=0)
    logits = blockport.load(source, dtype=dtype, backend="reference")(IDS)
    logits = logits.float() if widened else logits
    check = against(source, input_ids=IDS, logits=logits)
    assert check.status == "passed"
    assert f" {dtype}".replace("torch.", "") in check.detail
    wrong = factory.alter(source, lambda weights: weights["decoder.1.mlp.layer_2.weight"].neg_())
    assert against(wrong, input_ids=IDS, logits=logits).status == "failed"


def test_only_a_near_tie_excuses_other_experts(factory, against):
    def tie(weights):
        router, token = weights["decoder.0.mlp.router.weight"], weights["embeddings.word_embeddings_weight"][20]
        gap = router[1] - router[0]
        router[1] -= token * (gap @ token) / (token @ token)

    moe = {"type": "moe", "experts": 2, "intermediate_size": 20, "router_selection_bias": {"enabled": True}}
    source = factory.make({"a": {"mlp": moe, "normalization": {"type": "none"}}, "b": BLOCK}, noise=0)
    source = factory.alter(source, tie)
    recordings = []
    for bias in (-2e-7, 2e-7, 0.2):
        model = blockport.load(source)
        model.state_dict()["decoder.0.mlp.router_selection_bias"][0] = bias
        recordings.append(model(IDS))
    assert (recordings[0] - recordings[1]).abs().max() > 0.01
    checks = [against(source, input_ids=IDS, logits=logits) for logits in recordings]
    assert [check.status for check in checks] == ["passed", "passed", "failed"]
    assert any("near tie" in gap for check in checks[:2] for gap in check.not_exercised)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"logits": None}, "expected input_ids and logits"),
        ({"input_ids": IDS.float()}, "whole numbers"),
        ({"input_ids": IDS[0]}, "whole numbers of shape"),
        ({"input_ids": IDS[:0]}, "whole numbers of shape"),
        ({"input_ids": IDS + 10000}, "token ids from 0"),
        ({"input_ids": -IDS}, "token ids from 0"),
        ({"logits": torch.zeros(2, 23, 96)}, "expected logits to be"),
        ({"logits": torch.zeros(2, 24, 96, dtype=torch.int32)}, "floating-point"),
        ({"logits_all_heads": torch.zeros(2, 24, 96)}, "batch, time, head"),
    ],
)
def test_a_malformed_recording_is_refused(against, changes, words):
    tensors = {name: tensor for name, tensor in (load_file(EXAMPLE_LOGITS) | changes).items() if tensor is not None}
    with pytest.raises(blockport.CheckpointError, match=words):
        against(EXAMPLE, **tensors)


def test_a_recording_of_another_vocabulary_fails(against):
    assert "vocabularies" in against(EXAMPLE, input_ids=IDS, logits=torch.zeros(2, 24, 7)).detail
