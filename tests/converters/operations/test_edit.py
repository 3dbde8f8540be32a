"""An edit gives the model that one would build by hand, and its report says where each tensor came from."""

import copy
import json
import runpy
import tracemalloc

import pytest
import torch
import yaml
from typer.testing import CliRunner

import blockport
from blockport.cli.main import app
from blockport.converters.operations import destination
from blockport.converters.operations.editing import edited
from support import hub_models
from support.checkpoints import ROOT, fixture, fixtures
from support.editing import perturbed
from support.hub_models import INPUT_IDS, VOCABULARY, assert_close, assert_same_bits, logits_of, pretrained, weights_of

SUPERNET = fixture("current/hf-apriel2-stochastic")
SHARED = yaml.safe_load((ROOT / "examples" / "tiny-shared-hybrid.yaml").read_text())
HEADS, GROUPS, SIZE = 8, 2, 12


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    hub_models.build("llama", num_hidden_layers=4, attention_bias=False).save_pretrained(folder)
    return folder


def fates(report):
    return {each.name: each.fate for each in report.edit.tensors}


def short_config(folder):
    result = CliRunner().invoke(app, ["inspect", str(folder), "--config"], catch_exceptions=False)
    return yaml.safe_load(result.stdout)


def test_dropping_blocks_matches_transformers(llama, tmp_path):
    report = blockport.edit(llama, tmp_path / "out", to="hf", drop_blocks="0,2")

    by_hand = pretrained(llama)
    before = logits_of(by_hand)
    by_hand.model.layers = by_hand.model.layers[1::2]
    assert_close(logits_of(pretrained(tmp_path / "out")), logits_of(by_hand))
    assert (before - logits_of(by_hand)).abs().max() > 0.1
    assert [block.source for block in report.edit.blocks] == [1, 3]
    assert report.edit.dropped_blocks == [0, 2]
    assert set(fates(report).values()) == {"kept"}
    assert {item.name.split(".")[1] for item in report.dropped} == {"0", "2"}
    assert [each.identical for each in report.checks["edit"].blocks] == [True, True]


def test_the_check_measures_the_logits(llama, tmp_path):
    check = blockport.edit(llama, tmp_path / "out", to="hf", drop_blocks=[3]).checks["edit"]

    ids = torch.randint(VOCABULARY, (80,), generator=torch.Generator().manual_seed(0))[None]
    assert check.inputs == "80 random tokens"
    before, after = (logits_of(pretrained(folder), ids) for folder in (llama, tmp_path / "out"))
    divergence = (before.softmax(-1) * (before.log_softmax(-1) - after.log_softmax(-1))).sum(-1).mean()
    assert check.max_error == pytest.approx((before - after).abs().max().item(), abs=1e-4)
    assert check.kl_divergence == pytest.approx(divergence.item(), abs=1e-4)


@pytest.mark.parametrize(("asked", "name"), [("attn", "attn"), ("gdn", "delta"), ("ssm", "ssm")])
def test_selecting_matches_the_supernet_that_runs_that_mixer(asked, name, tmp_path):
    report = blockport.edit(SUPERNET.checkpoint, tmp_path / "out", select=f"0-1={asked}")

    supernet = blockport.load(SUPERNET.checkpoint)
    for block in supernet.decoder:
        block.mixer = block.mixer.mixers[name]
    ids = INPUT_IDS % 96
    assert_close(logits_of(blockport.load(tmp_path / "out"), ids), logits_of(supernet, ids))
    assert set(fates(report).values()) == {"kept"}
    # Even the main mixer, which leaves the logits as they were, is not called verified.
    assert (report.checks["edit"].max_error == 0) == (name == "delta")
    assert (report.verified, report.evidence) == (False, "unverified")


def test_selected_attention_is_served_by_transformers(tmp_path):
    blockport.edit(SUPERNET.checkpoint, tmp_path / "out", to="hf", select={0: "attn", 1: "attn"}, check=False)

    supernet = blockport.load(SUPERNET.checkpoint)
    for block in supernet.decoder:
        block.mixer = block.mixer.mixers["attn"]
    assert_close(logits_of(pretrained(tmp_path / "out"), INPUT_IDS % 96), logits_of(supernet, INPUT_IDS % 96))


@pytest.mark.parametrize("tied", [False, True])
def test_the_vocabulary_is_padded_with_the_mean_and_trimmed_back(tied, tmp_path):
    model = hub_models.build("llama", tie_word_embeddings=tied)
    model.save_pretrained(tmp_path / "old")

    padded = blockport.edit(tmp_path / "old", tmp_path / "padded", to="hf", vocab_size=128)
    trimmed = blockport.edit(tmp_path / "padded", tmp_path / "trimmed", to="hf", vocab_size=VOCABULARY, check=False)

    before, after = logits_of(model), logits_of(pretrained(tmp_path / "padded"))
    assert_close(after[..., :VOCABULARY], before)
    assert_close(after[..., VOCABULARY:], before.mean(-1, keepdim=True))
    assert list(fates(padded).values()).count("derived") == len(trimmed.dropped) == 2 - tied
    assert_same_bits(weights_of(tmp_path / "trimmed"), weights_of(tmp_path / "old"))


def test_trimming_minds_the_tokenizer(tmp_path):
    hub_models.build("llama", eos_token_id=50).save_pretrained(tmp_path / "old")
    hub_models.write_tokenizer(tmp_path / "old")

    with pytest.raises(blockport.UsageError, match="would lose the model's eos_token_id, 50"):
        blockport.edit(tmp_path / "old", tmp_path / "out", vocab_size=50)
    report = blockport.edit(tmp_path / "old", tmp_path / "out", vocab_size=90, dry_run=True)
    assert "The tokenizer has 7 tokens beyond" in report.warnings[0]
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("mixer", ["gdn", "kda", "mamba_2"])
def test_a_new_mixer_starts_from_the_attention(mixer, llama, tmp_path):
    report = blockport.edit(llama, tmp_path / "out", replace=f"1,3={mixer}")

    old, new = weights_of(llama), weights_of(tmp_path / "out")
    q, k, v, o = (old[f"model.layers.3.self_attn.{name}_proj.weight"] for name in "qkvo")
    wide_k, wide_v = (
        each.view(GROUPS, SIZE, -1).repeat_interleave(HEADS // GROUPS, 0).flatten(0, 1) for each in (k, v)
    )
    expected = {
        "gdn": {"in_proj_qkvz": torch.cat([q, wide_k, wide_v]), "out_proj": o},
        "kda": {"q_proj": q, "k_proj": wide_k, "v_proj": wide_v, "o_proj": o},
        "mamba_2": {"in_proj.c": q, "in_proj.b": k, "in_proj.x": v, "out_proj": o},
    }[mixer]
    for name, tensor in expected.items():
        assert torch.equal(new[f"decoder.3.mixer.{name}.weight"][: len(tensor)], tensor), name
    for name, fate in fates(report).items():
        replaced = name.startswith(("decoder.1.mixer.", "decoder.3.mixer."))
        derived = name.partition("mixer.")[2].removesuffix(".weight") in expected
        assert fate == ("kept" if not replaced else "derived" if derived else "new"), name
    assert [each.block for each in report.checks["edit"].blocks if each.identical] == [0, 2]

    model = blockport.load(tmp_path / "out")
    model.loss(INPUT_IDS).backward()
    assert all(parameter.grad.any() for parameter in model.decoder[3].mixer.parameters())


def test_a_derived_kda_points_the_way_of_the_attention_and_is_not_shut(llama, tmp_path):
    """On one token, attention returns its value. So does the delta rule, with the sign of query times key."""
    blockport.edit(llama, tmp_path / "out", replace="0=kda", check=False)
    old, model, seen = pretrained(llama).model.layers[0].self_attn, blockport.load(tmp_path / "out"), {}
    model.decoder[0].mixer.register_forward_pre_hook(lambda _, inputs: seen.update(hidden=inputs[0]))
    model.decoder[0].mixer.o_proj.register_forward_pre_hook(lambda _, inputs: seen.update(read=inputs[0]))
    model(INPUT_IDS[:1, :1])

    values = old.v_proj(seen["hidden"]).view(GROUPS, SIZE).repeat_interleave(HEADS // GROUPS, 0)
    read = seen["read"].view(HEADS, SIZE)
    assert torch.cosine_similarity(read, torch.nn.functional.silu(values / 2)).abs().min() > 0.99
    assert 0.1 < read.square().mean().sqrt() < 0.16


def test_a_smaller_state_keeps_each_query_with_its_key_and_value(llama, tmp_path):
    config = short_config(llama)
    (block,) = config["blocks"].values()
    block["mixer"] = {"type": "mamba_2", "d_inner": HEADS * SIZE, "d_xb": GROUPS * SIZE, "state_size": 4}
    blockport.edit(llama, tmp_path / "out", config=config, check=False)

    old, mixer = pretrained(llama).model.layers[0].self_attn, blockport.load(tmp_path / "out").decoder[0].mixer
    hidden = torch.randn(1, 3, 48)
    k, v = (
        layer(hidden).view(1, 3, GROUPS, SIZE).repeat_interleave(4, 2).flatten(2) for layer in (old.k_proj, old.v_proj)
    )
    b, x = (mixer._repeat(mixer.in_proj[part](hidden)).flatten(2) for part in "bx")
    assert_close(mixer.out_proj(mixer.in_proj["c"](hidden) * b * x), old.o_proj(old.q_proj(hidden) * k * v))


def test_the_seed_decides_only_what_is_new(llama, tmp_path):
    def run(name, **options):
        report = blockport.edit(llama, tmp_path / name, replace={1: "kda"}, check=False, **options)
        return fates(report), weights_of(tmp_path / name)

    (fate, first), (_, again), (_, other) = run("first"), run("again"), run("other", seed=1)
    assert_same_bits(again, first)
    assert {fate[name] for name in first if not torch.equal(first[name], other[name])} == {"new"}
    assert {each for name, each in run("random", derive=False)[0].items() if "1.mixer" in name} == {"new"}


def test_a_config_takes_each_tensor_where_it_fits(llama, tmp_path):
    config = short_config(llama)
    assert len(yaml.safe_dump(config).splitlines()) < 35
    ((name, block),) = config["blocks"].items()
    delta = {"type": "kda", "heads": HEADS, "head_dim": SIZE}
    config["blocks"]["both"] = {**block, "mixer": {"type": "stochastic", "mixers": {"a": block["mixer"], "d": delta}}}
    config["blocks"]["wide"] = {**copy.deepcopy(block), "mlp": {**block["mlp"], "intermediate_size": 64}}
    config |= {"block_pattern": [name, "both", "wide", name], "num_blocks": 4}
    (tmp_path / "model.yaml").write_text(yaml.safe_dump(config))

    report = blockport.edit(llama, tmp_path / "out", config=tmp_path / "model.yaml", drop_blocks="0")

    found = {each.name: (each.fate, *each.sources) for each in report.edit.tensors}
    assert found["decoder.1.mixer.mixers.a.query.weight"] == ("kept", "decoder.2.mixer.query.weight")
    assert found["decoder.1.mixer.mixers.d.q_proj.weight"] == ("derived", "decoder.2.mixer.query.weight")
    assert found["decoder.2.mixer.key.weight"] == ("kept", "decoder.3.mixer.key.weight")
    assert found["decoder.2.mlp.layer_1.weight"] == found["decoder.3.mixer.key.weight"] == ("new",)
    assert [(each.source, each.untouched) for each in report.edit.blocks] == [
        (1, True),
        (2, False),
        (3, False),
        (None, False),
    ]
    assert "decoder.2.mlp.layer_1.weight" in report.warnings[0]


def test_a_stored_config_is_accepted_everywhere(llama, tmp_path):
    blockport.convert(llama, tmp_path / "native", to="blockport")
    path = tmp_path / "native" / "config.json"
    document = json.loads(path.read_text())

    assert blockport.ModelConfig.parse(document) == blockport.load(llama).config
    with pytest.raises(blockport.ConfigError, match="upgrade"):
        blockport.ModelConfig.parse({**document, "format_version": 99})
    blockport.init(path, tmp_path / "fresh")
    assert hub_models.config_of(tmp_path / "fresh") == document
    blockport.edit(llama, tmp_path / "out", config={**document, "eos_token_id": 9}, check=False)
    assert hub_models.config_of(tmp_path / "out") == {**document, "eos_token_id": 9}


def test_a_shared_block_survives_the_loss_of_its_first_use(tmp_path):
    source = perturbed({**SHARED, "num_blocks": 6}, tmp_path / "old")

    dropped = blockport.edit(source, tmp_path / "dropped", drop_blocks="1", check=False)
    replaced = blockport.edit(source, tmp_path / "replaced", replace="1=gdn", dry_run=True)

    old, new = weights_of(source), weights_of(tmp_path / "dropped")
    assert torch.equal(new["decoder.2.mixer.query.weight"], old["decoder.1.mixer.query.weight"])
    assert len(new) == len(old)
    assert not dropped.dropped
    assert "no longer all share" in replaced.warnings[0]


def test_the_options_of_writing_apply(llama, tmp_path):
    options = {"standalone": True, "checksums": True, "context_length": 48}
    report = blockport.edit(llama, tmp_path / "out", replace="1=gdn", check=False, **options)

    assert "class GatedDeltaNet" in (tmp_path / "out" / "modeling_blockport.py").read_text()
    assert hub_models.config_of(tmp_path / "out")["max_position_embeddings"] == 48
    assert report.checksums.output.keys() == report.files.keys()
    assert report.options["replace"] == {"1": "gdn"}


def test_a_cast_is_not_called_identical(llama, tmp_path):
    check = blockport.edit(llama, tmp_path / "out", drop_blocks="1", dtype="bf16").checks["edit"]
    assert check.status == "passed"
    assert "0 of them are identical" in check.detail


def test_the_check_fails_on_a_block_from_the_wrong_place(llama, tmp_path, monkeypatch):
    def misplace(source, *arguments, gather=edited.gather_weights):
        tensors, report = gather(source, *arguments)
        return {**tensors, "decoder.2.norm_1.weight": source.tensors["decoder.1.norm_1.weight"]}, report

    monkeypatch.setattr(edited, "gather_weights", misplace)
    monkeypatch.setattr(
        edited, "_left_behind", lambda source, *_: [edited.Dropped(n, "", t) for n, t in source.stored.items()]
    )
    with pytest.raises(blockport.VerificationError, match="Block 2 should be block 3 of the source"):
        blockport.edit(llama, tmp_path / "out", drop_blocks="0")
    assert not (tmp_path / "out").exists()


def test_the_check_fails_on_a_flipped_bit(llama, tmp_path, monkeypatch):
    def damage(files, advance, write=destination.write_files):
        write(files, advance)
        (path,) = (each for each in files if each.suffix == ".safetensors")
        data = bytearray(path.read_bytes())
        data[len(data) // 8 * 4] ^= 1
        path.write_bytes(data)

    monkeypatch.setattr(destination, "write_files", damage)
    with pytest.raises(blockport.VerificationError, match="The output is not the edited model") as failure:
        blockport.edit(llama, tmp_path / "out", replace="0=gdn")
    assert failure.value.report.evidence == "failed"
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "No edit was asked for"),
        ({"drop_blocks": "4"}, "names block 4, but the model has 4 blocks"),
        ({"drop_blocks": "0-3"}, "Keep at least one"),
        ({"drop_blocks": "3-1"}, "rising ranges"),
        ({"drop_blocks": [-1]}, "Count blocks from 0"),
        ({"drop_blocks": "0-999999999"}, "Count blocks from 0"),
        ({"replace": "1"}, "as in 1,3=gdn"),
        ({"replace": ["1=gdn", "0-1=kda"]}, "Block 1 is given two mixers"),
        ({"replace": "1=lstm"}, "Choose one of .*gdn"),
        ({"replace": "1=attention"}, "is attention already"),
        ({"replace": "1=ssd"}, "State them in a --config"),
        ({"replace": "1=gdn", "drop_blocks": "1"}, "both name block 1"),
        ({"select": "1=gdn"}, "no stochastic mixer"),
        ({"vocab_size": 0}, "Invalid vocab_size"),
        ({"config": SHARED, "vocab_size": 200}, "cannot go with it"),
        ({"config": {**SHARED, "hidden_size": 64}}, "blockport init"),
        ({"config": {**SHARED, "hiden": 1}}, "hiden: unknown key"),
        ({"replace": "1=kda", "to": "hf:llama"}, "Formats that fit"),
    ],
)
def test_a_bad_request_is_refused(options, message, llama, tmp_path):
    with pytest.raises(blockport.BlockportError, match=message):
        blockport.edit(llama, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_the_command(llama, tmp_path):
    arguments = [
        "--replace",
        "1=gdn",
        "--replace",
        "3=mamba",
        "--drop-blocks",
        "0",
        "--vocab-size",
        "100",
        "--no-check",
    ]
    result = CliRunner().invoke(app, ["edit", str(llama), str(tmp_path / "out"), *arguments], catch_exceptions=False)

    assert result.exit_code == 0
    assert "blocks 0 (was 1)" in result.stdout
    assert "never verified" in result.stdout
    inspection = blockport.inspect(tmp_path / "out")
    assert [inspection.blocks[name].mixer for name in inspection.layout] == ["gdn", "attention", "mamba"]
    assert inspection.vocab_size == 100


@pytest.mark.slow
def test_memory_is_bounded(tmp_path):
    block = {"mixer": {"type": "attention", "heads": 16, "head_groups": 4}}
    config = {"hidden_size": 1024, "embeddings": {"vocab_size": 50_000}, "blocks": {"a": block}, "num_blocks": 2}
    blockport.init({**config, "tied_embedding_weight": True}, tmp_path / "old")

    tracemalloc.start()
    blockport.edit(tmp_path / "old", tmp_path / "new", replace="1=gdn", vocab_size=100_000, check=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 << 20, "the padded table has 400 MiB"


@pytest.mark.slow
@pytest.mark.parametrize(
    "each", fixtures("fast_llm", "distributed", "apriel2_text", "apriel_hybrid_ssm", "starcoder2"), ids=str
)
def test_every_fixture_can_be_edited_and_its_short_config_means_the_same(each, tmp_path):
    report = blockport.edit(each.checkpoint, tmp_path / "same", config=short_config(each.checkpoint))
    assert report.checks["edit"].max_error == 0
    assert all(block.untouched for block in report.edit.blocks)

    mixer = "kda" if report.edit.blocks[0].mixer == "gdn" else "gdn"
    report = blockport.edit(each.checkpoint, tmp_path / "hybrid", replace={0: mixer})
    assert report.checks["edit"].status == "passed"


@pytest.mark.slow
def test_the_example_runs(tmp_path):
    pytest.importorskip("peft")
    hub_models.build("llama", num_hidden_layers=4).save_pretrained(tmp_path / "llama")
    hub_models.write_tokenizer(tmp_path / "llama")

    example = runpy.run_path(str(ROOT / "examples" / "hybrid_from_transformer.py"))
    losses = dict(example["main"](tmp_path, tmp_path / "llama", "gdn", steps=3))

    assert losses["derived weights, tuned"] < losses["derived weights"]
    assert losses["random weights, tuned"] < losses["random weights"]
