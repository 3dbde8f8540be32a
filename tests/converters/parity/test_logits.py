"""Correct conversions pass, however much their structure or their types differ."""

import json
import weakref

import pytest
import torch

import blockport
from blockport.converters.formats.reading import read_checkpoint
from blockport.converters.parity.execution import forward, session
from blockport.converters.parity.execution.inputs import choose_tokens
from support.checkpoints import EXAMPLE, fixtures

RMS = {"type": "rms_norm"}
MLP = {"intermediate_size": 20, "gated": True}
ATTENTION = {"type": "attention", "heads": 4, "head_groups": 2, "rotary": {"type": "default"}}
BLOCK = {"mixer": ATTENTION, "mlp": MLP, "normalization": RMS}
MOE = {**MLP, "type": "moe", "experts": 4}
CENTRED = {**RMS, "zero_centered": True}


def logits_check(*folders, **options):
    return blockport.verify(*folders, **options).checks["logits"]


@pytest.mark.parametrize("fixture", fixtures("fast_llm", "state_dict"), ids=str)
def test_no_correct_conversion_of_a_fixture_fails(factory, fixture):
    targets = blockport.inspect(fixture.checkpoint).targets
    fitting = [name for name, fit in targets.items() if fit.fits and name != "fast-llm-resume"]
    fitting = [name for name in fitting if not name.startswith("hf:")]  # `hf` chooses one of them.
    for target, dtype in [*((name, None) for name in fitting), (fitting[-1], "bfloat16")]:
        assert factory.convert(fixture.checkpoint, target, dtype=dtype).checks["logits"].status == "passed"


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [None, "bfloat16", "float16"])
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16], ids=str)
def test_folds_fillers_and_unrolled_blocks_pass(factory, stored, dtype):
    blocks = {
        "shared": {**BLOCK, "share_weights": True, "residual_scale": 0.3},
        "mixer": {"mixer": ATTENTION, "normalization": RMS},
        "mlp": {"mlp": MLP, "normalization": RMS, "residual_scale": 1.7},
    }
    source = factory.make(
        blocks,
        num_blocks=5,
        embeddings={"vocab_size": 50, "embedding_scale": 4.9},
        tied_embedding_weight=True,
        head={"normalization": CENTRED, "logits_scale_factor": 0.7},
        add_linear_biases=False,
    )
    source = factory.alter(source, dtype=stored)
    report = factory.convert(source, "fast-llm-0.3", dtype=dtype)
    check = report.checks["logits"]
    assert [(block.block, block.passed) for block in check.blocks] == [(index, True) for index in range(5)]
    assert all(block.tolerance < 1e-3 for block in check.blocks)
    assert (check.drift is None) == (dtype is None)
    assert logits_check(report.destination, source).status == "passed"


def test_a_wrong_row_under_a_fold_and_a_cast_fails(factory):
    source = factory.make({"a": BLOCK, "b": {**BLOCK, "residual_scale": 0.3}}, noise=0)
    folded = factory.convert(source, "fast-llm").destination
    name = "decoder.1.mlp.layer_2.weight"
    check = logits_check(
        source, factory.alter(folded, lambda weights: weights[name][3].mul_(1.02), dtype=torch.bfloat16)
    )
    assert (check.status, check.first_block, check.tensors) == ("failed", 1, [name])


def test_values_that_moved_within_a_tensor_pass_under_a_cast(factory):
    def reorder_neurons(weights):
        first, second = (weights[f"decoder.0.mlp.layer_{number}.weight"] for number in (1, 2))
        first.copy_(first.flip(0))
        second.copy_(second.flip(1))

    source = factory.make({"a": {"mlp": {"intermediate_size": 20}}}, add_linear_biases=False)
    check = logits_check(source, factory.alter(source, reorder_neurons, dtype=torch.bfloat16))
    assert (check.status, check.drift.dtypes) == ("passed", ["bfloat16"])


def test_split_blocks_are_aligned_by_sublayer(factory):
    whole = factory.make({"a": BLOCK}, num_blocks=2)
    halves = {"mixer": {**BLOCK, "mlp": None}, "mlp": {**BLOCK, "mixer": None}}

    def split(weights):
        for name, tensor in weights.copy().items():
            if name.startswith("decoder."):
                _, index, rest = name.split(".", 2)
                weights[f"decoder.{2 * int(index) + rest.startswith(('mlp', 'norm_2'))}.{rest}"] = tensor

    parted = factory.alter(whole, split, {"blocks": halves, "block_pattern": list(halves), "num_blocks": 4})
    assert logits_check(whole, parted).status == "passed"
    wrong = factory.alter(parted, lambda weights: weights["decoder.3.mlp.layer_2.weight"].neg_())
    assert (logits_check(whole, wrong).first_block, logits_check(wrong, whole).first_block) == (1, 3)


@pytest.mark.parametrize(
    ("settings", "block", "words"),
    [
        ({"num_blocks": 1, "prediction_blocks": []}, 1, "only the first has it"),
        ({"prediction_blocks": []}, 2, "2 prediction heads and the other 1"),
        ({"embeddings.position_embeddings.enabled": False}, None, "tables of positions"),
    ],
)
def test_a_missing_part_fails(factory, settings, block, words):
    embeddings = {"vocab_size": 50, "position_embeddings": {"enabled": True}, "num_position_embeddings": 9}
    source = factory.make({"a": BLOCK}, num_blocks=2, prediction_blocks=["a"], embeddings=embeddings)
    check = logits_check(source, factory.alter(source, settings=settings))
    assert (check.status, check.first_block) == ("failed", block)
    assert words in check.detail


def test_unrelated_models_fail(factory):
    assert "hidden size: " in logits_check(factory.make({"a": BLOCK}), EXAMPLE).detail
    assert logits_check(factory.make({"a": BLOCK}), factory.make({"a": {"mixer": {"type": "mamba"}}})).first_block == 0


def test_a_model_that_gives_nan_fails_against_itself(factory):
    broken = factory.alter(
        factory.make({"a": BLOCK}), lambda weights: weights["decoder.0.norm_2.weight"][0].fill_(torch.inf)
    )
    report = blockport.verify(broken, broken)
    assert (report.checks["logits"].first_block, report.checks["logits"].sublayer) == (0, "mlp")
    assert json.loads(report.model_dump_json())["checks"]["logits"]["blocks"][0]["relative_error"] is None


def test_a_flip_at_a_near_tie_is_no_fault(factory):
    def tie(weights):
        router = weights["decoder.0.mlp.router.weight"]
        router[1] = router[0] * (1 + 2e-7 * torch.randn(24))

    def nudge(weights):
        weights["decoder.0.mlp.router.weight"][1] *= 1 + 2e-7 * torch.randn(24)

    source = factory.alter(factory.make({"a": {"mlp": MOE}, "b": BLOCK}), tie)
    other, ids = (
        factory.alter(source, nudge),
        choose_tokens([read_checkpoint(source)], windows=False).ids,
    )
    assert (blockport.load(source)(ids) - blockport.load(other)(ids)).abs().max() > 0.1
    check = logits_check(source, other)
    assert check.status == "passed"
    assert check.blocks[0].tolerance < 1e-3


def test_an_expert_that_no_token_chooses_is_still_run(factory):
    source = factory.make({"a": {"mlp": {**MOE, "router_selection_bias": {"enabled": True}}}})
    source = factory.alter(source, lambda weights: weights["decoder.0.mlp.router_selection_bias"][2].fill_(-100))
    check = logits_check(
        source, factory.alter(source, lambda weights: weights["decoder.0.mlp.layer_2.weight"][2].neg_())
    )
    assert (check.status, check.max_error) == ("failed", 0)
    assert "every expert" in check.detail


def test_a_window_too_long_to_run_is_named_and_compared(factory):
    source = factory.make({"a": {"mixer": {**ATTENTION, "window_size": 50000}}})
    assert "window of 50,000" in logits_check(source, source, full_run=True).not_exercised[0]
    assert logits_check(source, factory.alter(source, settings={"blocks.a.mixer.window_size": 50001})).first_block == 0


@pytest.mark.parametrize(
    ("mixer", "setting", "value"),
    [
        ({**ATTENTION, "query_norm": RMS, "add_linear_biases": True}, "mixer.query_norm.epsilon", 1.01e-5),
        ({"type": "ssd", "head_size": 8, "state_size": 4}, "mixer.max_step_size", 1e3),
        ({"type": "ssd", "head_size": 8, "state_size": 4}, "mixer.min_step_size", 1e-12),
    ],
)
def test_thresholds_that_no_input_reaches_are_compared(factory, mixer, setting, value):
    source = factory.make({"a": BLOCK, "b": {"mixer": mixer}}, num_blocks=2)
    check = logits_check(source, factory.alter(source, settings={f"blocks.b.{setting}": value}))
    assert (check.status, check.first_block, check.sublayer) == ("failed", 1, "mixer")
    assert [block.passed for block in check.blocks] == [True, False]
    assert f"{setting} is not the same" in check.detail


def test_the_figures_of_a_cast_are_those_of_whole_logits(factory, monkeypatch):
    monkeypatch.setattr(forward, "CHUNK_VALUES", 20000)
    source = factory.make({"a": BLOCK}, num_blocks=3)
    report = factory.convert(source, "blockport", dtype="bfloat16")
    ids = choose_tokens([read_checkpoint(source)], windows=False).ids
    exact, cast = (blockport.load(folder)(ids)[0].detach().double() for folder in (source, report.destination))
    divergence = (exact.softmax(1) * (exact.log_softmax(1) - cast.log_softmax(1))).sum(1).mean()
    drift = report.checks["logits"].drift
    assert drift.max_error == pytest.approx(float((exact - cast).abs().max()), rel=1e-2)
    assert drift.kl_divergence == pytest.approx(float(divergence), rel=1e-2)
    assert drift.top1_agreement == float((exact.argmax(1) == cast.argmax(1)).double().mean())


def test_tolerances_follow_the_model(factory):
    calm, sharp = (factory.make({"a": {"mixer": ATTENTION}}, noise=noise) for noise in (0, 3))
    tolerances = [logits_check(each, each, full_run=True).blocks[0].tolerance for each in (sharp, calm)]
    assert tolerances[0] > 5 * tolerances[1]


def test_one_sublayer_is_loaded_at_a_time(factory, monkeypatch):
    loaded, assign, peaks = weakref.WeakSet(), forward.assign, []

    def watch(module, *arguments):
        if type(module).__name__ == "Block":
            peaks.append(len(loaded))
            loaded.add(module.mixer or module.mlp)
        assign(module, *arguments)

    source = factory.make({"a": {**BLOCK, "mlp": MOE}}, num_blocks=3)
    cast = factory.alter(source, dtype=torch.bfloat16)
    monkeypatch.setattr(forward, "assign", watch)
    assert blockport.verify(source, cast, kernels=True).verified
    assert set(peaks) == {0}


def test_a_block_too_large_is_skipped_and_the_output_unverified(factory, monkeypatch):
    monkeypatch.setattr(session, "free_memory", lambda _: 1000)
    report = factory.convert(EXAMPLE, "blockport", full_run=True)
    assert (report.checks["logits"].status, report.verified) == ("skipped", False)
    assert "GiB free" in report.checks["logits"].detail


def test_running_out_of_memory_skips(factory, monkeypatch):
    monkeypatch.setattr(forward, "assign", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    assert logits_check(EXAMPLE, EXAMPLE, full_run=True).status == "skipped"
