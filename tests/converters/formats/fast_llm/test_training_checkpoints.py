"""Training checkpoints: their layouts, the evidence that chooses among them, and the optimizer state."""

import hashlib
import json
from datetime import date
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import blockport
from blockport.converters.core.log import ConversionLog
from blockport.converters.formats.fast_llm.config_reading.read_config import read_config
from blockport.converters.formats.fast_llm.distributed.layout import Parallelism, make_layout
from blockport.converters.formats.fast_llm.distributed.revisions import Revision, Rules
from blockport.converters.formats.fast_llm.metadata import parse_metadata
from support.checkpoints import fixture
from support.editing import (
    assert_recorded,
    assert_same_bits,
    copy,
    edit_config,
    edit_metadata,
    edit_tensors,
    metadata,
    stored,
)

PR358, EARLY_0_4 = fixture("legacy/pr358_distributed_gpt"), fixture("current/v04-early-distributed")
TENSOR_PARALLEL, NAMED = fixture("legacy/distributed_m2d_tp2"), fixture("legacy/with_optimizer")
LAYOUTS = [json.loads(line) for line in Path(__file__).with_name("layouts.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("revision", Revision, ids=lambda revision: revision.name)
def test_layouts_equal_those_of_fast_llms_own_code(revision):
    """Each case holds a config, and a digest of the names and shapes in each rank's groups at that commit."""
    cases = [case for case in LAYOUTS if case["revision"] == revision.name]
    assert cases
    for case in cases:
        found = parse_metadata(case["metadata"], case["name"])
        reading = read_config(
            found.base_model, found.provenance(date.fromisoformat(case["date"])), ConversionLog(case["name"])
        )
        rules = Rules(
            revision, reading.config, reading.provenance, reading.extras.section("peft"), tuple(case["mixers"])
        )
        parallelism = Parallelism.of(found, reading.extras.get("embeddings.vocab_parallel", True))
        layout = make_layout(reading.config, rules, parallelism)
        ranks = [
            [[[member.parameter.stored, member.shape] for member in group.members] for _, group in groups]
            for groups in (layout.groups(rank // parallelism.tensor, frozen=True) for rank in range(parallelism.world))
        ]
        assert hashlib.sha256(json.dumps(ranks).encode()).hexdigest()[:16] == case["digest"], case["name"]


@pytest.mark.parametrize(
    ("source", "right", "wrong"),
    [(PR358, "2025-09-18", "2025-08-01"), (EARLY_0_4, "2026-06-17", "2026-07-01")],
    ids=str,
)
def test_the_values_choose_a_layout_and_overrule_a_wrong_date(source, right, wrong):
    assert any("stored values single out" in note for note in blockport.inspect(source.checkpoint).notes)
    assert_recorded(source.checkpoint, source.expected, code_date=right)
    with pytest.raises(blockport.CheckpointError, match=f"values contradict --code-date {wrong}.*candidates"):
        blockport.inspect(source.checkpoint, code_date=wrong)


def test_values_that_tell_nothing_need_a_date(tmp_path):
    source = copy(EARLY_0_4.checkpoint, tmp_path / "source")
    size = len(load_file(source / "rank_0.safetensors")["weights_shard"])
    torch.manual_seed(0)
    save_file({"weights_shard": torch.rand(size)}, source / "rank_0.safetensors")
    with pytest.raises(blockport.AmbiguousCheckpointError, match="up to 2026-06-18.*from 2026-06-19 on.*--code-date"):
        blockport.convert(source, tmp_path / "out", to="fast-llm")
    with pytest.raises(blockport.CheckpointError, match="2024-05-01 cannot have written"):
        blockport.inspect(source, code_date="2024-05-01")
    for day in ("2026-06-18", "2026-06-19"):
        blockport.convert(source, tmp_path / day, to="fast-llm", code_date=day)
    name = "decoder.1.norm_1.weight/weights"
    assert not torch.equal(stored(tmp_path / "2026-06-18")[name], stored(tmp_path / "2026-06-19")[name])


def test_the_order_of_stochastic_mixers_is_never_guessed(tmp_path):
    part = {"heads": 1, "head_size": 4, "add_linear_biases": False}
    block = {
        "mixer": {"type": "stochastic", "mixers": {"a": part, "b": part}, "main_mixer_name": "a"},
        "mlp": {"intermediate_size": 4, "add_linear_biases": False},
        "normalization": {"type": "none"},
    }
    model = {"hidden_size": 8, "embeddings": {"vocab_size": 4}, "decoder": {"num_blocks": 1, "block": block}}
    model |= {"tied_embedding_weight": True, "head": {"type": "language_model_head", "normalization": {"type": "none"}}}
    document = {"fast_llm_version": "0.3.0", "format": "distributed", "config": {"base_model": model}}
    values = torch.rand(32 + 2 * 128 + 64)
    save_file({"weights_shard": values}, tmp_path / "rank_0.safetensors")

    def query_of_a(order):
        (tmp_path / "metadata.yaml").write_text(json.dumps({**document, "metadata": {"mixer_order": order}}))
        return blockport.load(tmp_path, code_date="2025-12-20").decoder[0].mixer.mixers["a"].query.weight.flatten()

    with pytest.raises(blockport.AmbiguousCheckpointError, match="add `mixer_order`"):
        query_of_a(None)
    with pytest.raises(blockport.CheckpointError, match="expected mixer_order to list a, b"):
        query_of_a(["a"])
    # Keys and values are not split, and so come before both queries.
    assert torch.equal(query_of_a(["a", "b"]), values[160:192])
    assert torch.equal(query_of_a(["b", "a"]), values[224:256])


def test_a_missing_rank_is_named(tmp_path):
    source = copy(TENSOR_PARALLEL.checkpoint, tmp_path / "source")
    (source / "rank_1.safetensors").unlink()
    with pytest.raises(blockport.CheckpointError, match=r"rank_1\.safetensors.*rank 1 is missing"):
        blockport.inspect(source)


def test_swapped_ranks_and_mixed_steps_are_refused(tmp_path):
    source = copy(TENSOR_PARALLEL.checkpoint, tmp_path / "source")
    with edit_metadata(source) as document:
        document["metadata"]["completed_steps"] = 8
    with pytest.raises(blockport.CheckpointError, match="expected the shard of step 8, found that of step 7"):
        blockport.inspect(source)
    (source / "rank_1.safetensors").replace(source / "rank_0.safetensors")
    (source / "rank_1.safetensors").write_bytes((TENSOR_PARALLEL.checkpoint / "rank_0.safetensors").read_bytes())
    with pytest.raises(blockport.CheckpointError, match="expected the shard of rank 0, found that of rank 1"):
        blockport.inspect(source)


def test_shards_that_do_not_fit_the_config_are_refused(tmp_path):
    source = copy(TENSOR_PARALLEL.checkpoint, tmp_path / "source")
    with edit_config(source) as config:
        config["vocab_size"] += 2
    with pytest.raises(
        blockport.CheckpointError, match=r"rank_0\.safetensors: expected [\d,]+ values in weights_shard"
    ):
        blockport.inspect(source)


def test_without_the_flag_the_report_says_what_was_left(tmp_path):
    report = blockport.convert(NAMED.checkpoint, tmp_path / "out", to="fast-llm")
    assert {item.name for item in report.dropped} == {name for name in stored(NAMED.checkpoint) if "exp_avgs" in name}
    assert any("Adam moments" in note and "--keep-optimizer" in note for note in report.notes)
    assert (metadata(tmp_path / "out")["shards"], "optimizer" in metadata(tmp_path / "out")["metadata"]) == (
        ["weights"],
        False,
    )


def with_moments(source):
    """Moments that are simple functions of their weights, which shows whether they move alike."""
    with edit_tensors(source) as tensors:
        for name, tensor in list(tensors.items()):
            tensors[name.replace("/weights", "/exp_avgs")] = -tensor
            tensors[name.replace("/weights", "/exp_avgs_sq")] = tensor**2
    with edit_metadata(source) as document:
        document["shards"] = ["weights", "exp_avgs", "exp_avgs_sq"]
        document["metadata"] |= {"completed_steps": 7, "optimizer": {"current_step": 7}}
    return source


@pytest.mark.parametrize("target", ["fast-llm", "fast-llm-0.3", "fast-llm-0.2-split"])
@pytest.mark.parametrize("name", ["legacy/rope_interleaved", "legacy/jul_m2"])
def test_moments_make_the_same_moves_as_their_weights(name, target, tmp_path):
    source = with_moments(copy(fixture(name).checkpoint, tmp_path / "source"))
    blockport.convert(source, tmp_path / "out", to=target, keep_optimizer=True)
    tensors = stored(tmp_path / "out")
    for key in [key for key in tensors if key.endswith("/weights")]:
        assert torch.equal(tensors[key.replace("/weights", "/exp_avgs")], -tensors[key])
        assert torch.equal(tensors[key.replace("/weights", "/exp_avgs_sq")], tensors[key] ** 2)
    assert metadata(tmp_path / "out")["metadata"]["optimizer"] == {"current_step": 7}


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("legacy/logits_scale", {"to": "fast-llm"}, "must absorb a logit scale.*fit: fast-llm-0.3"),
        ("legacy/lora_key_value", {"to": "fast-llm"}, "LoRA adapters are merged"),
        ("legacy/jul_m2", {"to": "blockport"}, "holds no optimizer state"),
        ("legacy/jul_m2", {"to": "fast-llm", "dtype": "bfloat16"}, "a dtype cannot go with"),
    ],
)
def test_moments_that_cannot_be_kept_are_refused(name, options, message, tmp_path):
    source = with_moments(copy(fixture(name).checkpoint, tmp_path / "source"))
    with pytest.raises(blockport.BlockportError, match=message):
        blockport.convert(source, tmp_path / "out", keep_optimizer=True, **options)


def test_our_own_shards_need_no_date_even_if_their_values_tell_nothing(tmp_path):
    source = copy(fixture("current/v04-distributed-tp2").checkpoint, tmp_path / "shards")
    blockport.convert(source, named := tmp_path / "named", to="fast-llm")
    with edit_tensors(named) as tensors:
        tensors.update({name: torch.ones_like(tensor) for name, tensor in tensors.items()})
    blockport.convert(with_moments(named), out := tmp_path / "out", to="fast-llm-resume")

    assert blockport.inspect(out).has_optimizer
    with edit_metadata(out) as document:
        del document["metadata"]["blockport_shards"]
    with pytest.raises(blockport.AmbiguousCheckpointError):
        blockport.inspect(out)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_resumable_checkpoint_holds_what_the_trainer_reads(frozen, tmp_path):
    source = with_moments(copy(fixture("legacy/rope_interleaved").checkpoint, tmp_path / "source"))
    with edit_config(source) as config:
        config["transformer"]["mlp_lr_scale"] = 0.0 if frozen else None
    out = tmp_path / "run" / "checkpoint" / "7"
    report = blockport.convert(source, out, to="fast-llm-resume", max_shard_size="70kB", verify=True)
    assert report.verified
    assert (out / "ok").is_file()
    assert len(list(out.glob("rank_*"))) == metadata(out)["config"]["distributed"]["world_size"] > 2
    assert (metadata(out)["format"], metadata(out)["metadata"]["completed_steps"]) == ("distributed", 7)

    blockport.convert(source, tmp_path / "direct", to="fast-llm", keep_optimizer=True)
    blockport.convert(out, tmp_path / "resumed", to="fast-llm", keep_optimizer=True)
    expected = stored(tmp_path / "direct")
    for name in [name for name in expected if frozen and ".mlp." in name and "exp_avgs" in name]:
        expected[name] = torch.zeros_like(expected[name])
    assert_same_bits(stored(tmp_path / "resumed"), expected)
