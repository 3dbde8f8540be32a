"""Settings whose meaning depends on the code that ran them, beyond what their own keys say."""

import pytest
import torch
from safetensors.torch import save_file

import blockport
from blockport.converters.core.log import ConversionLog
from blockport.converters.formats.fast_llm.config_reading.read_config import read_config
from blockport.converters.formats.fast_llm.distributed.layout import Parallelism, make_layout
from blockport.converters.formats.fast_llm.distributed.revisions import Revision, Rules, possible_mixer_orders
from blockport.converters.formats.fast_llm.metadata import parse_metadata
from support.checkpoints import fixture
from support.editing import (
    assert_recorded,
    assert_same_logits,
    copy,
    edit_config,
    edit_metadata,
    error_against,
    metadata,
    perturbed,
    stored,
)

MTP = fixture("legacy/hybrid_mtp")
SEPTEMBER = {"d_inner": 32, "d_xb": 16}
AUGUST = {**SEPTEMBER, "normalization": {"type": "layer_norm"}}


def read(document, code_date=None):
    found = parse_metadata(document, "metadata.yaml")
    return read_config(found.base_model, found.provenance(code_date), ConversionLog("metadata.yaml"))


def with_extra_heads(ssm=None, typed=True, **transformer):
    """The metadata of a 16-bit model of two blocks and two extra heads."""
    kind = "hybrid_ssm" if ssm else "gpt"
    base_model = {"prediction_heads": 3, "transformer": {"num_layers": 2, "hidden_size": 16, **transformer}}
    base_model |= {"ssm": ssm, "hybrid_block_layout": ["m2", "t"]} if ssm else {}
    config = {"base_model": base_model, "distributed": {"training_dtype": "bfloat16"}}
    return {"fast_llm_version": "0.2.0", "model": kind, "config": config | ({"type": kind} if typed else {})}


def flatten(source, folder, revision):
    """The `distributed` twin of a named checkpoint, on one rank."""
    document, tensors = metadata(source), stored(source)
    found = parse_metadata(document, "metadata.yaml")
    names = [key.removesuffix("/weights") for key in tensors]
    reading = read_config(found.base_model, found.provenance(None, tensor_names=names), ConversionLog("metadata.yaml"))
    layout = make_layout(
        reading.config, Rules(revision, reading.config, reading.provenance, reading.extras.new()), Parallelism()
    )
    parts = []
    for _, group in layout.groups(0, frozen=True):
        # Mamba 1's input projection has two names.
        keys = [f"{member.parameter.stored}/weights" for member in group.members]
        parts += [tensors[key if key in tensors else key.replace("proj_weight", "proj.weight")] for key in keys]
        parts.append(torch.zeros(group.slice_size - group.size))
    folder.mkdir()
    save_file({"weights_shard": torch.cat([part.flatten() for part in parts])}, folder / "rank_0.safetensors")
    (folder / "metadata.yaml").write_bytes((source / "metadata.yaml").read_bytes())
    with edit_metadata(folder) as document:
        document.update(format="distributed", metadata={})
    return folder


@pytest.mark.parametrize(
    ("ssm", "typed", "windows", "scales"),
    [
        (None, False, [None, None], [0.2, 0.2]),
        (None, True, [5, 5], [0.3, 0.4]),
        (AUGUST, True, [None, None], [0.2, 0.2]),
        (SEPTEMBER, True, [5, 5], [0.3, 0.4]),
    ],
    ids=["gpt of April", "later gpt", "hybrid of August", "hybrid of September"],
)
def test_the_extra_heads_at_first_had_the_last_blocks_number(ssm, typed, windows, scales):
    options = {"window_size": 5, "max_window_layers": 3, "per_layer_lr_scale": [1, 0.1, 0.2, 0.3, 0.4]}
    heads = [use.config for use in read(with_extra_heads(ssm, typed, **options)).config.uses()[2:]]
    assert [head.mixer.window_size for head in heads] == windows
    assert [head.lr_scale for head in heads] == scales


def test_a_config_that_cannot_tell_the_extra_heads_numbers_says_so():
    model = with_extra_heads(window_size=5, max_window_layers=3)["config"]
    assert any("--code-date" in text for text in blockport.migrate_config(model, to="blockport").warnings)
    dated = blockport.migrate_config(model, to="blockport", code_date="2025-05-01").config
    assert dated["prediction_blocks"] == ["attention"] * 2


def test_an_extra_ssm_head_was_frozen_with_the_last_block():
    document = with_extra_heads({**AUGUST, "per_layer_lr_scale": [1, 1, 0, 1, 1]})
    document["config"]["base_model"]["hybrid_block_layout"] = ["m2"]
    reading = read(document)
    rules = Rules(Revision.FROZEN_GROUPS, reading.config, reading.provenance, reading.extras.new())
    assert {parameter.layer for parameter in rules.parameters() if rules.is_frozen(parameter)} == {2, 4, 6}


def test_default_mtp_type_later_chose_only_between_attention_and_ssm(tmp_path):
    source = copy(MTP.checkpoint, tmp_path / "source")
    with edit_config(source) as config:
        config["default_mtp_type"] = "m"
        config["ssm"]["normalization"] = {"type": "layer_norm"}
    assert_recorded(source, MTP.expected)
    assert_recorded(flatten(source, tmp_path / "flat", Revision.FROZEN_GROUPS), MTP.expected)
    with pytest.raises(blockport.AmbiguousCheckpointError, match="default_mtp_type.*2025-08-12"):
        blockport.migrate_config(config, to="blockport")
    for day, kind in (("2025-07-25", "mamba"), ("2025-08-12", "mamba_2")):
        assert blockport.migrate_config(config, to="blockport", code_date=day).config["prediction_blocks"] == [kind] * 2


def test_julys_shards_are_not_read_in_septembers_order(tmp_path):
    named = fixture("legacy/hybrid_m")
    source = copy(named.checkpoint, tmp_path / "source")
    with edit_config(source) as config:
        config["ssm"]["normalization"] = {"type": "layer_norm"}
    july = flatten(source, tmp_path / "july", Revision.FROZEN_GROUPS)
    assert_recorded(july, named.expected, code_date="2025-07-25")
    with pytest.raises(blockport.CheckpointError, match="values contradict --code-date 2025-09-17"):
        blockport.inspect(july, code_date="2025-09-17")


def supernet(folder, **other):
    main = {"type": "attention", "heads": 2, "rotary": {"type": "default", "theta": 50}}
    mixer = {"type": "stochastic", "mixers": {"full": main, "other": main | other}, "main_mixer_name": "full"}
    config = {"hidden_size": 16, "embeddings": {"vocab_size": 48}, "blocks": {"a": {"mixer": mixer, "mlp": {}}}}
    return perturbed(config, folder)


@pytest.mark.parametrize("other", [{"window_size": 3}, {"rotary": {"type": "default", "theta": 900}}], ids=str)
def test_the_parts_of_a_stochastic_mixer_share_the_last_ones_tables(other, tmp_path):
    source, (key,) = tmp_path / "source", other
    with pytest.raises(blockport.UnsupportedTargetError, match="main mixer `full`.*`other`, whose name sorts last"):
        blockport.convert(supernet(tmp_path / "unlike", **other), source, to="fast-llm")
    blockport.convert(supernet(tmp_path / "alike"), source, to="fast-llm")
    with edit_config(source) as config:
        config["decoder"]["blocks"]["a"]["mixer"]["mixers"]["other"] |= other
    parts = blockport.load(source).config.blocks["a"].mixer.mixers
    assert getattr(parts["full"], key) == getattr(parts["other"], key)
    assert any(f"`full` states its own {key}" in text for text in blockport.inspect(source).warnings)

    report = blockport.migrate_config(config, to="fast-llm")
    assert report.config == config
    assert any("sorts last" in text for text in report.warnings)


def test_under_flash_attention_each_part_keeps_its_window(tmp_path):
    source = tmp_path / "source"
    blockport.convert(supernet(tmp_path / "alike"), source, to="fast-llm")
    with edit_metadata(source) as document:
        document["config"]["distributed"] = {"compute_dtype": "bfloat16"}
        document["config"]["base_model"]["decoder"]["blocks"]["a"]["mixer"]["mixers"]["other"]["window_size"] = 3
    blockport.convert(source, tmp_path / "out", to="fast-llm")
    assert_same_logits(tmp_path / "alike", tmp_path / "out")


def test_sinkhorn_routing_is_not_read_as_a_top_k_softmax(tmp_path):
    experts = fixture("legacy/moe_shared_experts")
    source = copy(experts.checkpoint, tmp_path / "source")
    with edit_config(source) as config:
        config["transformer"] |= {"expert_routing_type": "sinkhorn", "mlp_lr_scale": [None]}
    assert error_against(source, experts.expected) > 0.1
    blockport.convert(source, tmp_path / "out", to="fast-llm")
    assert metadata(tmp_path / "out")["config"]["base_model"]["decoder"]["block"]["mlp"]["routing"] == "sinkhorn"
    assert_same_logits(source, tmp_path / "out")


def test_the_discrete_mixer_does_not_go_to_code_that_crashes_on_it(tmp_path):
    source = fixture("legacy/jul_m2d_one_group").checkpoint
    with pytest.raises(blockport.UnsupportedTargetError, match="discrete_mamba_2, on which.*crashes.*fast-llm-0.3"):
        blockport.convert(source, tmp_path / "out", to="fast-llm-0.2-split")


def test_0_3_0_pairs_neighbouring_channels_without_triton(tmp_path):
    interleaved, source = fixture("legacy/rope_interleaved"), tmp_path / "source"
    halves = copy(interleaved.checkpoint, tmp_path / "halves")
    with edit_config(halves) as config:
        config["transformer"]["rotary"]["triton"] = True
    blockport.convert(halves, source, to="fast-llm-0.3")
    assert error_against(source, interleaved.expected) > 0.1
    with edit_config(source) as config:
        config["decoder"]["block"]["mixer"]["rotary"]["triton"] = False
    assert_recorded(source, interleaved.expected)


def test_only_the_interleaved_part_of_a_stochastic_mixer_is_reordered(tmp_path):
    source = tmp_path / "source"
    blockport.convert(supernet(tmp_path / "alike"), source, to="fast-llm")
    with edit_config(source) as config:
        config["head"]["type"] = "language_model_head"
        mixer = config["decoder"]["blocks"]["a"]["mixer"]
        mixer["main_mixer_name"], mixer["mixers"]["full"]["rotary"]["triton"] = "other", False
    blockport.convert(source, tmp_path / "out", to="fast-llm")
    old, new = stored(source), stored(tmp_path / "out")
    assert {key.split(".")[4] for key in old if not torch.equal(old[key], new[key])} == {"full"}


def test_every_order_of_the_parts_of_all_stochastic_mixers_is_a_candidate():
    blocks = {
        name: {"mixer": {"type": "stochastic", "mixers": {part: {} for part in parts}}}
        for name, parts in (("x", "bc"), ("y", "ab"))
    }
    decoder = {"type": "pattern", "blocks": blocks, "pattern": ["x", "y"]}
    base_model = {"decoder": decoder, "head": {"type": "language_model_head"}}
    reading = read({"fast_llm_version": "0.3.0", "config": {"base_model": base_model}})
    orders = possible_mixer_orders(reading.config, reading.provenance)
    assert sorted(map("".join, orders)) == ["abc", "acb", "bac", "bca", "cab", "cba"]
