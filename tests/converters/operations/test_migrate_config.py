"""Configs of every era and shape, saved in every way."""

import json
import os
import random
import textwrap
from pathlib import Path

import pytest
import yaml

import blockport
from blockport.converters.core.settings import architecture
from support.checkpoints import EXAMPLE, FIXTURES, ROOT, fixture, fixtures
from support.editing import assert_same_logits, copy, edit_config, edit_tensors, metadata, perturbed, stored
from support.random_configs import random_config

TARGETS = ("blockport", "fast-llm", "fast-llm-0.3", "fast-llm-0.2-split")
TRAINING = (ROOT / "examples" / "legacy-training.yaml").read_text()
PUBLIC = FIXTURES.parent / "public"


@pytest.fixture
def migrate(tmp_path):
    def run(text, to="fast-llm", **options):
        path = tmp_path / "config.yaml"
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
        return blockport.migrate_config(path, to=to, **options)

    return run


def native(source, **options):
    config = blockport.migrate_config(source, to="blockport", **options).config
    envelope = ("model_type", "format_version", "carried")
    return blockport.ModelConfig.parse({key: config[key] for key in config if key not in envelope}).resolve()


def layers(config):
    """What a model is, whatever its blocks are called."""
    config = architecture(config)
    return [use.config for use in config.uses()], config.replace(blocks={}, block_pattern=[], prediction_blocks=[])


def model(transformer=None, **top):
    return {"transformer": {"num_layers": 2, "hidden_size": 64, **(transformer or {})}, **top}


@pytest.mark.skipif(not PUBLIC.is_dir(), reason="Fast-LLM's own example configs lie beside the full fixture set")
def test_fast_llms_mistral_config_becomes_its_own_later_spelling():
    ours = blockport.migrate_config(PUBLIC / "mistral-0.2.yaml", to="fast-llm")
    theirs = yaml.safe_load((PUBLIC / "mistral-0.4.yaml").read_text())

    def holds(whole, part):
        return all(holds(whole[key], value) for key, value in part.items()) if isinstance(part, dict) else whole == part

    assert holds(ours.config["model"], theirs["model"])
    assert layers(native(ours.config)) == layers(native(theirs))
    assert blockport.migrate_config(PUBLIC / "mistral-0.4.yaml", to="fast-llm").changes == []


@pytest.mark.parametrize("target", TARGETS[2:])
def test_before_0_4_all_outside_the_model_stays_byte_for_byte(migrate, target):
    report = migrate(TRAINING, target)
    before, after = TRAINING[: TRAINING.index("model:\n")], TRAINING[TRAINING.index("\n# Where") :]
    assert report.text.startswith(before)
    assert report.text.endswith(after)
    assert all(line[line.index("#") :] in report.text for line in TRAINING.splitlines() if "#" in line)
    assert yaml.safe_load(report.text)["model"] == report.config["model"]
    assert all(change.reason for change in report.changes)


def test_keys_that_the_target_lost_are_listed(migrate):
    assert migrate(TRAINING + "colour: blue\n", gpus=8).obsolete_keys.keys() == {"colour"}
    assert migrate(TRAINING, "fast-llm-0.3").obsolete_keys == {}


def test_a_comment_follows_its_key(migrate):
    lines = [line.strip() for line in migrate(TRAINING).text.splitlines()]
    assert lines[lines.index("# Narrower than the default of 4.") + 1] == "kernel_size: 3"


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_migrating_twice_changes_nothing(migrate, target):
    sources = [TRAINING, *(yaml.safe_dump(random_config(random.Random(seed), "0.2")) for seed in range(6))]
    sources += [(each.checkpoint / "metadata.yaml").read_text() for each in fixtures("fast_llm")[::3]]
    migrated = 0
    for text in sources:
        try:
            once = migrate(text, target)
        except blockport.UnsupportedTargetError:
            continue
        twice = migrate(once.text, target)
        assert (twice.text, twice.changes) == (once.text, [])
        migrated += 1
    assert migrated > 5


@pytest.mark.parametrize(
    "name", ["legacy/jul_m2", "legacy/apr_m2_means_discrete", "current/v03-pattern-windows", "current/v04-norms"]
)
def test_every_shape_of_document_gives_the_model_that_the_checkpoint_is(name, tmp_path):
    folder = fixture(name).checkpoint
    document, expected = metadata(folder), blockport.load(folder).config
    (tmp_path / "model.json").write_text(json.dumps(document["config"]))
    shapes = [
        folder / "metadata.yaml",
        {"model": document["config"]},
        tmp_path / "model.json",
        document["config"]["base_model"],
    ]
    dated = {"code_date": "2025-05-01"} if "apr" in name else {}
    for source in shapes:
        assert native(source, **dated) == expected
    assert (
        json.loads(blockport.migrate_config(tmp_path / "model.json", to="blockport", **dated).text)["model_type"]
        == "blockport"
    )


def test_the_flat_metadata_of_2024():
    folder = fixture("legacy/sep24_state_dict").checkpoint
    report = blockport.migrate_config(folder / "state_dict.safetensors.index.json", to="fast-llm")
    assert report.config["fast_llm_version"] == "0.4.0"
    assert native(report.config) == blockport.load(folder).config
    assert any("never put migrated metadata beside old weights" in warning for warning in report.warnings)


def test_initialisation_dropout_and_the_training_type_are_carried():
    transformer = {"init_method_std": 0.02, "init_method_max": 0.05, "init_method_std_mlp_2": 0.003}
    transformer |= {"hidden_dropout": 0.1, "attention_dropout": 0.2, "normalization": {"initialization_range": 0.3}}
    ssm = {"d_xb": 32, "dt_rank": 4, "dt_min": 0.01, "dt_init_floor": 0.002, "dt_init": "constant", "dt_scale": 3.0}
    base = model(transformer, init_method_std_embed=0.5, ssm=ssm, hybrid_block_layout=["t", "m2"])
    source = {"base_model": base, "distributed": {"training_dtype": "bf16"}}
    config = native(source)
    schemes = {name: spec.initialization.model_dump(exclude_none=True) for name, spec in config.tensors().items()}
    normal = {"type": "normal", "mean": 0, "max": 0.05}
    assert schemes["embeddings.word_embeddings_weight"] == {**normal, "std": 0.5}
    assert schemes["decoder.0.mixer.value.weight"] == schemes["decoder.1.mlp.layer_1.weight"] == {**normal, "std": 0.02}
    assert schemes["decoder.0.mixer.dense.weight"] == {**normal, "std": 0.02 / 2}
    assert schemes["decoder.1.mlp.layer_2.weight"] == {**normal, "std": 0.003}
    assert schemes["decoder.1.mixer.dt_proj.weight"] == {"type": "fill", "value": 1.5}
    assert schemes["decoder.1.mixer.dt_proj.bias"] == {
        "type": "mamba_dt_bias",
        "min_step_size": 0.01,
        "max_step_size": 0.1,
        "floor": 0.002,
    }
    assert schemes["head.final_norm.weight"] == {"type": "uniform", "mean": 1, "scale": 0.3}
    attention = config.blocks["attention"]
    assert (config.embeddings.dropout, attention.dropout, attention.mixer.dropout) == (0.1, 0.1, 0.2)
    for target in TARGETS[1:]:
        migrated = blockport.migrate_config(source, to=target)
        assert native(migrated.config).tensors() == config.tensors()
        assert native(migrated.config).blocks["attention"] == attention
        assert migrated.config["distributed"] == {"training_dtype" if "0.2" in target else "compute_dtype": "bf16"}
        assert migrated.warnings == []


def test_every_learning_rate_scale_is_carried():
    transformer = {"num_layers": 4, "per_layer_lr_scale": [None, 0.0, 1.0, 0.5, 0.5], "attention_lr_scale": 0.1}
    transformer |= {"num_experts": 2, "add_linear_biases": False, "mlp_lr_scale": [0.2, 0.2], "router_lr_scale": 0.3}
    ssm = {
        "d_xb": 32,
        "mamba_lr_scale": 0.7,
        "per_layer_lr_scale": [1, 2, 3, 4, 5],
        "normalization": {"type": "rms_norm"},
    }
    source = model(transformer, ssm=ssm, hybrid_block_layout=["t", "t", "m2", "m2"], tie_word_embeddings=False)
    source |= {"embeddings_lr_scale": 0.0, "output_lr_scale": 0.9}
    config = native(source)
    assert config.layout == ["attention", "attention_v2", "mamba_2", "mamba_2"]
    expected = {
        "embeddings.word_embeddings_weight": 0,
        "decoder.0.norm_1.weight": 0,
        "decoder.1.mixer.dense.weight": 0.1,
        "decoder.1.mlp.layer_2.weight": 0.2,
        "decoder.1.mlp.router.weight": 0.3,
        "decoder.3.mixer.A_log": 0.35,
        "head.output_weights": 0.9,
        "head.final_norm.weight": 1,
    }
    assert {name: config.tensors()[name].lr_scale for name in expected} == pytest.approx(expected)
    for target in TARGETS[1:]:
        report = blockport.migrate_config(source, to=target)
        assert native(report.config) == config
        assert [note.split(",")[0] for note in report.notes] == [
            "Dropped ssm.normalization",
            "Dropped ssm.per_layer_lr_scale",
        ]


def test_distillation_becomes_named_losses():
    source = model(distillation_model="big", teacher_softmax_temperature=2.0, language_model_loss_factor=0.1)
    assert blockport.migrate_config(source, to="fast-llm").config["head"]["losses"] == {
        "distillation": {"type": "distillation", "reference_model": "big", "temperature": 2.0},
        "cross_entropy": {"type": "label", "weight": 0.1},
    }


def test_the_old_ssm_fields_in_the_split_spelling():
    ssm = {"conv_kernel_dimension": 3, "activation_type": "identity", "expansion_factor": 3, "d_xb": 8, "dt_rank": 4}
    report = blockport.migrate_config(model(ssm=ssm, hybrid_block_layout=["t", "m2d"]), to="fast-llm-0.2-split")
    ssm = report.config["ssm"]
    assert (ssm["type"], ssm["d_inner"]) == ("discrete_mamba_2", 192)
    assert ssm["convolution_layer"] == {"kernel_size": 3, "activation": "identity", "bias": {"enabled": True}}
    assert not {"d_xb", "dt_rank", "expansion_factor"} & ssm.keys()
    assert any("crashes" in warning for warning in report.warnings)


def test_an_m2_that_may_mean_either_mixer_needs_a_date():
    source = model(ssm={"n_qk_heads": 4, "n_v_heads": 4}, hybrid_block_layout=["m2"])
    with pytest.raises(blockport.AmbiguousCheckpointError, match="--code-date"):
        native(source)
    assert [native(source, code_date=day).layout[0] for day in ("2025-05-01", "2025-08-01")] == [
        "discrete_mamba_2",
        "mamba_2",
    ]


def test_a_config_that_a_target_cannot_hold_is_refused():
    with pytest.raises(blockport.UnsupportedTargetError, match="block `mamba`.*fit: blockport, fast-llm-0.3"):
        blockport.migrate_config(model(hybrid_block_layout=["m"]), to="fast-llm")


PARTIAL = """
    pretrained: {path: /models/old, format: fast_llm}
    model:
      base_model:
        transformer: {window_size: null, head_groups: 16, hidden_dropout: 0.1, rotary: {theta: 5.0e+5}}
"""


def test_a_partial_config_stays_partial(migrate):
    report = migrate(PARTIAL)
    block = {"mixer": {"head_groups": 16, "rotary": {"theta": 500000}, "window_size": None}, "dropout": 0.1}
    assert report.partial
    assert report.config["model"] == {"base_model": {"embeddings": {"dropout": 0.1}, "decoder": {"block": block}}}
    assert migrate(report.text).text == report.text
    assert migrate(PARTIAL, "fast-llm-0.2-split").text == textwrap.dedent(PARTIAL)
    assert "hidden_size" not in migrate(PARTIAL, "blockport").text
    assert migrate("pretrained: {path: old}\n").text == "pretrained: {path: old}\n"


def test_a_partial_config_that_cannot_be_placed_says_what_to_add(migrate):
    with pytest.raises(blockport.ConfigError, match="expansion_factor.*add transformer.hidden_size"):
        migrate("pretrained: {path: old}\nmodel: {base_model: {hybrid_block_layout: [m], ssm: {expansion_factor: 3}}}")


RANGES = """
    layers:
      default: {num_layers: 6, hidden_size: 64, window_size: 128, normalization: {type: rms_norm}}
      layers:
        - layer_ranges: [{begin: 4}]
          updates: {window_size: null, normalization/epsilon: 0.001}
        - layer_ranges: [{begin: 0, end: 6, step: 2}]
          updates: {ffn_hidden_size: 96, normalization: {epsilon: 0.01}}
"""


def test_layer_ranges_lower_to_named_blocks(migrate):
    config = native(yaml.safe_load(RANGES))
    rows = [
        (block.mixer.window_size, block.normalization.type, block.normalization.epsilon, block.mlp.intermediate_size)
        for block in (use.config for use in config.uses())
    ]
    even, odd, last = (128, "layer_norm", 0.01, 96), (128, "rms_norm", 1e-5, 256), (None, "rms_norm", 0.001, 256)
    assert (rows, len(config.blocks)) == ([even, odd, even, odd, last, last], 3)
    notes = " ".join(migrate(RANGES).notes)
    assert "replaces the whole `normalization` section, so type" in notes
    assert "also covers block 4" in notes


def test_a_checkpoint_with_layer_ranges_converts_like_any_other(tmp_path):
    document = {**yaml.safe_load(RANGES), "vocab_size": 48, "max_position_embeddings": 32}
    twin = perturbed(native(document).model_dump(), tmp_path / "twin")
    blockport.convert(twin, tmp_path / "renamed", to="fast-llm")
    source = copy(EXAMPLE, tmp_path / "source")
    with edit_tensors(source) as tensors:
        tensors.clear()
        for name, tensor in stored(tmp_path / "renamed").items():
            holder, _, rest = name.partition(".")
            index, _, inner = rest.partition(".")
            old = {"embeddings": f"0.{rest}", "head": f"7.{rest}"}.get(holder) or f"{int(index) + 1}.{inner}"
            tensors[f"layers.{old}".replace("mixer", "self_attn")] = tensor
    with edit_config(source) as config:
        config.clear()
        config |= document | {"hybrid_block_layout": ["t"]}
    assert blockport.convert(source, tmp_path / "out", to="fast-llm", verify=True).verified
    assert_same_logits(twin, tmp_path / "out")


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (
            {"layer_ranges": [{}], "updates": {"hidden_size": 8}},
            r"layers\.layers\[0\]\.updates\.hidden_size.*same in all",
        ),
        ({"layer_ranges": [], "updates": {}}, r"layers\.layers\[0\].*not empty"),
        ({"layer_ranges": [{"step": 0}]}, "positive `step`"),
        ({"layer_ranges": [{}], "updates": {"windw_size": 8}}, r"updates\.windw_size: unknown key.*`window_size`"),
    ],
)
def test_bad_layer_ranges_name_their_entry(entry, message):
    with pytest.raises(blockport.ConfigError, match=message):
        native({"layers": {"default": {"num_layers": 2}, "layers": [entry]}})


SAVED = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-be"),
    "big-endian UTF-16": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "big-endian UTF-32": lambda text: f"\ufeff{text}".encode("utf-32-be"),
    "exponent without a dot": lambda text: text.replace("1.0e-05", "1e-5"),
    "True and no": lambda text: text.replace("true", "True").replace("false", "no"),
    "document markers": lambda text: f"---\n{text}...\n",
    "anchors and a merge key": lambda text: text.replace("      gated: true\n", "      <<: &shared {gated: true}\n"),
    "flow style": lambda text: yaml.safe_dump(yaml.safe_load(text), default_flow_style=True, sort_keys=False),
    "JSON": lambda text: json.dumps(yaml.safe_load(text), indent="\t"),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(migrate, way):
    assert SAVED[way](TRAINING) != TRAINING
    assert migrate(SAVED[way](TRAINING)).config == migrate(TRAINING).config


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding", "stray"),
    [("", "utf-8", b"\xe9"), ("\ufeff", "utf-8", b"\x92"), ("\ufeff", "utf-16-le", b"\0\xdc")],
)
def test_a_stray_byte_is_named_and_never_changes_how_the_rest_reads(migrate, mark, encoding, stray, line_end):
    text = f"{mark}run: {{experiment_dir: /data/données}}\nmodel: {{base_model: {{vocab_size: 9}}}}\n# ".replace(
        "\n", line_end
    )
    assert migrate(text.encode(encoding)).config["run"]["experiment_dir"] == "/data/données"
    with pytest.raises(blockport.ConfigError, match=r"config\.yaml.* on line 3\..*save the file as UTF-8\.$"):
        migrate(text.encode(encoding) + stray + line_end.encode(encoding))


def test_anchors_across_the_border_of_the_model_section(migrate):
    report = migrate("""
        batch: {sequence_length: &length 512}
        model:
          base_model:
            max_position_embeddings: *length
            transformer: {num_layers: &depth 3, normalization: &norm {type: rms_norm}}
        run:
          experiment_name: *depth  # as deep as the model
          tensor_logs: *norm
    """)
    assert "experiment_name: 3  # as deep as the model" in report.text
    assert yaml.safe_load(report.text) == report.config
    assert report.config["model"]["base_model"]["embeddings"]["num_position_embeddings"] == 512


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("transformer:\n  gated: true\n  num_layers: 2\n  gated: false", "`gated` on line 4 repeats the one on line 2"),
        ('{"vocab_size": 1,\n "vocab_size": 2}', "`vocab_size` on line 2 repeats"),
        ("transformer:\n  num_layers: 010", "transformer.num_layers: the value 010 on line 2 is ambiguous"),
        ("\nvocab_size: 32,000", "the value 32,000 on line 2 is ambiguous"),
        ("vocab_size: 1:30", "the value 1:30 on line 1 is ambiguous"),
        ("transformer:\n\tgated: true", "line 2 with spaces"),
        ("transformer:\n  gated:\xa0true\n  num_layers: 2", "no-break space on line 2"),
        ("```yaml\nvocab_size: 9\n```", "Markdown fence on line 1"),
        ('{"model_type": "llama"}', "Hugging Face"),
        ("training: {train_iters: 1}", "`model` section"),
        ("model: {base_model: {}, bas_model: {}}", "`bas_model`"),
        ("colour: blue", "colour: unknown key"),
    ],
)
def test_what_cannot_be_read_says_where(migrate, text, message):
    with pytest.raises(blockport.ConfigError, match=message):
        migrate(text)


def test_an_odd_value_outside_the_model_is_none_of_our_business(migrate):
    assert (
        "experiment_name: 0123\n"
        in migrate("run:\n  experiment_name: 0123\nmodel:\n  base_model: {vocab_size: 9}").text
    )


def test_the_output_file_is_never_replaced_unasked(migrate, tmp_path):
    out = Path(tmp_path / "new" / "config.json")
    assert migrate(TRAINING, output=out).config == json.loads(out.read_text())
    with pytest.raises(blockport.OutputError, match="--overwrite"):
        migrate(TRAINING, "fast-llm-0.3", output=out)
    assert migrate(TRAINING, "fast-llm-0.3", output=out, overwrite=True).text == out.read_text()
    assert os.listdir(out.parent) == ["config.json"]


def test_a_partial_model_section_may_become_empty(migrate):
    text = "pretrained: {path: old}\nmodel:\n  base_model: {head: {losses: {policy: {type: grpo}}}}\n"
    report = migrate(text, "fast-llm-0.3")
    assert yaml.safe_load(report.text) == {"pretrained": {"path": "old"}, "model": {}}
    assert migrate(report.text, "fast-llm-0.3").changes == []


def test_a_date_in_late_0_3_is_obeyed_where_no_key_differs_from_0_4():
    config = {"hidden_size": 16, "decoder": {"block": {"mixer": {"type": "kda"}}}, "head": {"logits_scale_factor": 2}}
    report = blockport.migrate_config(config, to="fast-llm", code_date="2025-12-09")
    assert report.config["decoder"]["block"]["mixer"]["normalization"]["activation"] == "sigmoid"
    assert any("no longer to the logits" in warning for warning in report.warnings)
    for day in (None, "2025-12-09"):
        assert blockport.migrate_config(report.config, to="fast-llm", code_date=day).config == report.config


@pytest.mark.parametrize(
    ("stated", "mixer"),
    [
        ({"transformer": {"rotary": {"scale_factor": 4}}}, {"rotary": {"scale_factor": 4}}),
        ({"decoder": {"block": {"mixer": {"state_size": 8}}}}, {"state_size": 8}),
    ],
)
def test_a_partial_config_may_set_a_field_whose_type_only_the_pretrained_model_names(stated, mixer):
    report = blockport.migrate_config({"pretrained": {"path": "old"}, "model": {"base_model": stated}}, to="fast-llm")
    assert report.config["model"]["base_model"] == {"decoder": {"block": {"mixer": mixer}}}


def test_a_partial_config_takes_its_depth_from_its_learning_rate_scales(migrate):
    report = migrate("pretrained: {path: old}\nmodel: {base_model: {transformer: {per_layer_lr_scale: [1, 0, 0, 2]}}}")
    decoder = report.config["model"]["base_model"]["decoder"]
    assert [decoder["blocks"][name]["lr_scale"] for name in decoder["pattern"]] == [0, 0, 2]
    assert "num_blocks" not in decoder


def test_a_mixture_of_0_2_and_0_3_is_called_that():
    with pytest.raises(blockport.ConfigError, match="transformer.mixer: this mixes keys of 0.2 and 0.3"):
        blockport.migrate_config(model({"mixer": {"head_groups": 2}}), to="fast-llm")
