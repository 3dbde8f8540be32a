"""The whole model combines its embeddings, shared blocks and heads as its config says."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from blockport.errors import UsageError
from blockport.model.cache import Cache
from blockport.model.config import MoEConfig
from blockport.model.context import Context
from blockport.model.kernels.functions import activate
from blockport.model.layers.moe import auxiliary_loss, route
from blockport.model.recording import record_activations

ATTENTION = {"mixer": {"type": "attention", "heads": 2, "rotary": {"type": "default"}}, "mlp": {}}
MAMBA = {"mixer": {"type": "mamba", "state_size": 3}}
MOE = {"mlp": {"type": "moe", "experts": 4, "experts_per_token": 2, "z_loss_coefficient": 0.1}}
POSITIONS = {"vocab_size": 23, "position_embeddings": {"enabled": True}, "num_position_embeddings": 9}


@pytest.fixture
def ids():
    return torch.randint(23, (2, 9))


@pytest.fixture
def shared_and_unrolled(make_model):
    """One model that shares its block `a`, and one with equal copies of it."""
    layout = {"num_blocks": 3, "prediction_blocks": ["a"]}
    shared = make_model({"a": {**ATTENTION, "share_weights": True}, "m": MAMBA}, **layout)
    unrolled = make_model({"a": ATTENTION, "m": MAMBA}, **layout)
    unrolled.load_state_dict(dict(shared.named_parameters(remove_duplicate=False)))
    return shared, unrolled


def test_a_shared_block_sums_the_gradients_of_its_uses(shared_and_unrolled, ids):
    shared, unrolled = shared_and_unrolled
    assert shared.decoder[0] is shared.decoder[2] is shared.prediction_blocks[0]
    for model in shared_and_unrolled:
        model.loss(ids).backward()
    uses = (unrolled.decoder[0], unrolled.decoder[2], unrolled.prediction_blocks[0])
    for name, parameter in shared.decoder[0].named_parameters():
        assert_close(parameter.grad, sum(use.get_parameter(name).grad for use in uses))


@pytest.mark.parametrize("root", ["", "decoder"])
def test_each_use_of_a_shared_block_is_recorded(shared_and_unrolled, ids, root):
    recordings = []
    for model in shared_and_unrolled:
        with record_activations(model.get_submodule(root)) as activations:
            model(ids)
            # Below the whole model, the use in a prediction block has no path.
            (model.forward if root else model.all_heads)(ids)
        recordings.append(activations)
    assert_close(*recordings)
    names = {name.removeprefix("decoder.") for name in recordings[0]}
    assert names >= {"0", "0.mixer", "0.mixer.attended", "1.mixer.scan", "1.mixer.in_proj.z", "2.mlp.layer_1"}


def test_recording_leaves_no_hooks(shared_and_unrolled):
    model, _ = shared_and_unrolled
    with pytest.raises(UsageError), record_activations(model):
        model(torch.tensor([[99]]))
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_pieces_built_alone_give_the_models_logits(make_model, ids):
    model = make_model({"a": ATTENTION, "m": MAMBA}, embeddings=POSITIONS, tied_embedding_weight=True)
    config, context, hidden = model.config, Context.start(ids), ids
    assert not list(model.head.parameters(recurse=False))

    def like(piece, original):
        piece.double().load_state_dict(original.state_dict())
        return piece.eval()

    for part, original in zip(
        [config.embeddings, *config.blocks.values()], [model.embeddings, *model.decoder], strict=True
    ):
        hidden = like(part.get_layer(12), original)(hidden, context)
    head = like(config.head.get_layer(12, None), model.head)
    chunks = [head(hidden, rows) for rows in model.embeddings.word_embeddings_weight.split(10)]
    assert_close(torch.cat(chunks, -1), model(ids))


def test_scales_norms_and_cap_come_in_order(make_model, ids):
    norm = {"type": "rms_norm", "zero_centered": True, "epsilon": 0.1}
    block = {**ATTENTION, "post_mixer_normalization": norm, "residual_scale": 0.3, "output_scale": {"enabled": True}}
    head = {"logits_scale_factor": 4.0, "final_logit_softcap": 3.0}
    model = make_model({"a": block}, embeddings={**POSITIONS, "embedding_scale": 2.0}, head=head)
    (block,), table, context = model.decoder, model.embeddings, Context.start(ids)
    x = 2 * (table.word_embeddings_weight[ids] + table.position_embeddings_weight)
    x = x + 0.3 * F.rms_norm(block.mixer(block.norm_1(x), context), [12], 1 + block.post_mixer_norm.weight, 0.1)
    x = (x + 0.3 * block.mlp(block.norm_2(x), context)) * block.output_scale
    assert_close(model(ids), 3 * torch.tanh(4 * model.head.final_norm(x) @ model.head.output_weights.T / 3))


def test_a_model_may_have_no_blocks(make_model, ids):
    model = make_model({"m": MAMBA}, num_blocks=0)
    assert_close(model(ids), model.head(model.embeddings.word_embeddings_weight[ids], model.output_weights))


def test_gelu_has_two_forms():
    assert float(activate(torch.tensor(1.0), "gelu")) == pytest.approx(0.841192, abs=1e-6)
    assert float(activate(torch.tensor(1.0), "gelu_exact")) == pytest.approx(0.841345, abs=1e-6)


def test_extra_heads_read_the_input_of_the_last_block(make_model, ids):
    model = make_model({"a": ATTENTION, "m": MAMBA}, prediction_blocks=["m", "a"])
    before = model.all_heads(ids)
    assert torch.equal(before[:, :, 0], model(ids))
    for block, moved in ((1, [True, False, False]), (0, [True, True, True])):
        with torch.no_grad():
            model.decoder[block].norm_1.weight.mul_(2)
        assert (model.all_heads(ids) != before).any(-1).all(0).all(0).tolist() == moved


def test_loss_sums_heads_and_auxiliary_losses(make_model, ids):
    head = {"prediction_loss_coefficient": [1.0, 0.25]}
    model = make_model({"m": MAMBA, "e": MOE}, prediction_blocks=["e"], head=head)
    labels = torch.randint(23, ids.shape).masked_fill(torch.rand(ids.shape) < 0.3, -100)
    with record_activations(model) as seen:
        logits = model.all_heads(ids)
    expected = F.cross_entropy(logits[:, :-1, 0].mT, labels[:, 1:])
    expected += 0.25 * F.cross_entropy(logits[:, :-2, 1].mT, labels[:, 2:])
    for path in ("decoder.1", "prediction_blocks.0"):
        router = seen[f"{path}.mlp.router_logits"]
        shares = torch.bincount(router.topk(2).indices.flatten(), minlength=4).double() / 18
        expected += 0.01 * 4 * router.softmax(-1).mean(0) @ shares + 0.1 * router.logsumexp(-1).square().mean()
    assert_close(model.loss(ids, labels), expected)


def test_padding_does_not_change_the_loss(make_model, ids):
    model = make_model({"a": ATTENTION, "m": MAMBA, "e": MOE}, prediction_blocks=["e"], embeddings=POSITIONS)
    padded = F.pad(ids, (3, 2), value=-1)
    assert_close(model.loss(padded, attention_mask=padded >= 0), model.loss(ids))


def test_a_loss_without_targets_is_zero(make_model, ids):
    model = make_model({"m": MAMBA}, prediction_blocks=["m"])
    assert model.loss(ids[:, :1]) == 0
    assert model.loss(ids, torch.full_like(ids, -100)) == 0


@pytest.mark.parametrize("k", [1, 2])
def test_sinkhorn_balances_only_in_training(k):
    config = MoEConfig(experts=4, experts_per_token=k, routing="sinkhorn")
    logits = torch.randn(400, 4) + torch.tensor([200.0, 0, 0, 0])
    chosen, weights = route(config, logits, None, training=False)
    assert torch.equal(chosen, logits.topk(k).indices)
    assert_close(weights, (logits.sigmoid() if k == 1 else logits.softmax(-1)).gather(1, chosen))
    balanced, _ = route(config, logits, None, training=True)
    assert torch.bincount(balanced.flatten(), minlength=4).sub(100 * k).abs().max() < 25
    assert auxiliary_loss(config, logits, balanced) < auxiliary_loss(config, logits, chosen)


def test_a_stochastic_mixer_draws_by_weight_only_in_training(make_model, ids):
    weights = {"a": 1.0, "b": 3.0, "main": 0.0}
    mixer = {"type": "stochastic", "mixers": dict.fromkeys(weights, ATTENTION["mixer"]), "sampling_weights": weights}
    layer = make_model({"s": {"mixer": {**mixer, "main_mixer_name": "main"}}}).decoder[0].mixer
    ran = []
    for name, each in layer.mixers.items():
        each.register_forward_hook(lambda *_, name=name: ran.append(name))
    hidden, context = torch.randn(2, 9, 12), Context.start(ids)
    layer(hidden, context)
    layer.train()(hidden, replace(context, state={}))
    assert ran == ["main", "main"]
    for _ in range(200):
        layer(hidden, context)
    assert ran.count("main") == 2
    assert 125 < ran.count("b") < 175


@pytest.mark.parametrize(
    ("block", "options"),
    [
        ({**MAMBA, "dropout": 0.5}, {}),
        ({"mixer": {"type": "attention", "heads": 2, "dropout": 0.5}}, {}),
        ({"mlp": {**MOE["mlp"], "jitter_eps": 0.5}}, {}),
        (MAMBA, {"embeddings": {"vocab_size": 23, "dropout": 0.5}}),
    ],
)
def test_noise_applies_only_in_training(make_model, ids, block, options):
    model = make_model({"a": block}, **options)
    assert torch.equal(model(ids), model(ids))
    assert not torch.equal(model.train()(ids), model(ids))


@pytest.mark.parametrize("full_precision", [False, True])
def test_float32_norms_and_residual_in_a_bfloat16_model(make_model, ids, full_precision):
    embeddings = {"vocab_size": 23, "full_precision_residual": full_precision}
    model = make_model({"a": ATTENTION, "m": MAMBA, "e": MOE}, dtype=torch.bfloat16, embeddings=embeddings)
    before = model(ids)
    model.head.final_norm.float()
    model.decoder[2].mlp.router.float()
    with record_activations(model) as seen:
        assert torch.equal(model(ids), before)
    assert seen["decoder.2"].dtype == (torch.float32 if full_precision else torch.bfloat16)
    assert seen["decoder.1.mixer.scan"].dtype == torch.float32


def test_any_one_tensor_may_be_wider_than_the_rest(make_model, ids):
    model = make_model({"a": ATTENTION, "m": MAMBA, "e": MOE}, dtype=torch.float32).bfloat16()
    expected = model(ids).float()
    for name, parameter in model.named_parameters():
        parameter.data = parameter.data.float()
        assert (model(ids) - expected).abs().median() < 0.05 * expected.std(), name
        parameter.data = parameter.data.bfloat16()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([[[1, 23]]], "Token id 23 is out of range.* 0 to 22"),
        ([[[-1, 2]]], "Token id -1"),
        ([[[1] * 10]], "10 tokens is longer than .* 9 positions"),
        ([[1, 2]], r"shape \[batch, time\].*found \[2\]"),
        ([[[]]], "not be empty"),
        ([[[1.0]]], "must be int64"),
        ([[[1, 2]], [[1]]], "attention_mask must have the shape"),
        ([[[1, 2]], [[0, -9]]], "only 1 for a token and 0"),
        ([[[1, 2, 3]], [[1, 0, 1]]], "padding between"),
    ],
)
def test_bad_input_is_named(make_model, arguments, message):
    with pytest.raises(UsageError, match=message):
        make_model({"m": MAMBA}, embeddings=POSITIONS)(*map(torch.tensor, arguments))


def test_bad_labels_and_backends_are_named(make_model, ids):
    with pytest.raises(UsageError, match="Unknown backend 'fast'"):
        make_model({"m": MAMBA}, backend="fast")
    model = make_model({"m": MAMBA})
    with pytest.raises(UsageError, match="Label 50 is out of range"):
        model.loss(ids, torch.full_like(ids, 50))
    with pytest.raises(UsageError, match="labels must have the shape"):
        model.loss(ids, ids[:, 1:])


def test_a_refused_call_leaves_the_cache_usable(make_model, ids):
    model, cache = make_model({"a": ATTENTION, "m": MAMBA}, embeddings=POSITIONS), Cache()
    with torch.inference_mode():
        model(ids[:, :5], cache=cache)
    for bad, mask, message in (
        (ids[:1, :1], None, "holds 2 rows"),
        (ids[:, :5], None, "10 tokens is longer"),
        (ids[:, :2], torch.tensor([[1, 1], [0, 1]]), "only before the first token"),
        (ids[:, :2], torch.tensor([[1, 1], [1, 0]]), "only before the first token"),
    ):
        with pytest.raises(UsageError, match=message):
            model(bad, mask, cache)
    with torch.no_grad():
        assert_close(model(ids[:, 5:], cache=cache), model(ids)[:, 5:])
