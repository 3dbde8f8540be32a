"""LoRA adapters that PEFT saved are merged so that the logits are those of PEFT's own, unmerged model."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import blockport
import blockport.transformers
from blockport.cli.main import app
from blockport.converters.parity import against_transformers
from support.adapters import save_adapter
from support.hub_models import (
    MODELS,
    assert_close,
    assert_loads_as,
    config_of,
    logits_of,
    pretrained,
    weights_of,
    write_tokenizer,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

TIED = "llama/biases-tied-gelu"
QV = ["q_proj", "v_proj"]
CASES = {
    "rank-stabilised": ("llama", {"target_modules": "all-linear", "use_rslora": True}),
    "patterns": (
        "llama",
        {
            "target_modules": [*QV, "up_proj"],
            "rank_pattern": {"1.self_attn.q_proj": 5, "proj": 7, r"^model.layers.[02].mlp.*": 3},
            "alpha_pattern": {"v_proj": 0.7},
            "exclude_modules": ["0.self_attn.v_proj"],
        },
    ),
    "chosen layers": ("llama", {"target_modules": QV, "layers_to_transform": [0, 2], "layers_pattern": "layers"}),
    "transposed": ("gpt2", {"target_modules": r".*\.(c_attn|c_proj)"}),
    "saved modules": ("llama", {"target_modules": QV, "modules_to_save": ["lm_head", "input_layernorm"]}),
    "biases": (TIED, {"target_modules": QV, "bias": "all", "lora_bias": True}),
    "tied embeddings": (TIED, {"target_modules": ["embed_tokens"]}),
    "tied head": (TIED, {"target_modules": ["lm_head"]}),
    "saved tied head": (TIED, {"target_modules": QV, "modules_to_save": ["lm_head"]}),
    "saved tied embeddings": (TIED, {"target_modules": QV, "modules_to_save": ["embed_tokens"]}),
    "kept tied": (TIED, {"target_modules": QV, "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "factors kept tied": (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "fused rows": ("mamba2", {"target_modules": ["in_proj"]}),
    "stacked experts": ("mixtral", {"target_modules": "all-linear"}),
    "names in memory": ("nemotron_h", {"target_modules": QV, "target_parameters": ["experts.up_proj"]}),
}


@pytest.fixture(scope="module")
def tuned(saved, tmp_path_factory):
    """This is the folder of a plain adapter for the Llama, and the logits with it."""
    folder = tmp_path_factory.mktemp("tuned") / "adapter"
    return folder, save_adapter(saved("llama").folder, folder, target_modules=QV)


def altered(adapter, folder, tensors=lambda each: each, **settings):
    shutil.copytree(adapter, folder)
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    save_file(tensors(load_file(weights)), weights)
    return folder


def check_merge(name, settings, saved, tmp_path):
    base = saved(name)
    expected = save_adapter(base.folder, tmp_path / "adapter", **settings)
    assert (expected - base.logits).abs().max() > 0.01
    report = blockport.convert(base.folder, tmp_path / "out", to="hf", adapter=tmp_path / "adapter")
    assert_close(logits_of(pretrained(tmp_path / "out")), expected)
    assert not any("no factors" in warning for warning in report.warnings)


@pytest.mark.parametrize("case", CASES)
def test_the_output_computes_what_peft_does(case, saved, tmp_path):
    check_merge(*CASES[case], saved, tmp_path)
    if CASES[case][0] == TIED:
        assert config_of(tmp_path / "out")["tie_word_embeddings"] == (case in ("biases", "kept tied"))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_peft_is_a_witness_of_each_kind_of_adapter(case, saved, tmp_path):
    name, settings = CASES[case]
    save_adapter(saved(name).folder, tmp_path, **settings)
    check = blockport.verify(saved(name).folder, adapter=tmp_path).checks["independent"]
    assert check.status == "passed", check.detail


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in MODELS if "/" not in name and name not in ("gpt2", "zamba2")])
def test_every_family_takes_an_adapter(name, saved, tmp_path):
    # PEFT refuses a Mamba's `out_proj`, and transformers reads the weight of `dt_proj` without calling the layer.
    linear = (path for path, each in saved(name).model.named_modules() if type(each) is torch.nn.Linear)
    targets = [path for path in linear if not path.endswith(("out_proj", "dt_proj", "lm_head"))]
    check_merge(name, {"target_modules": targets}, saved, tmp_path)


def test_an_adapter_beside_the_model_applies_as_in_transformers(tuned, saved, tmp_path, monkeypatch):
    source = shutil.copytree(tuned[0], shutil.copytree(saved("llama").folder, tmp_path / "both"), dirs_exist_ok=True)
    report = blockport.convert(source, tmp_path / "out", to="hf", verify=True)
    assert not list((tmp_path / "out").glob("adapter*"))
    assert_close(logits_of(pretrained(tmp_path / "out")), logits_of(pretrained(source)))
    assert_loads_as(source, tuned[1])
    check = report.checks["independent"]
    assert [(each.side, each.status) for each in check.witnesses] == [("output", "passed"), ("source", "passed")]
    assert "PEFT" in check.detail
    assert blockport.verify(saved("llama").folder, tmp_path / "out").failed
    with pytest.raises(blockport.UsageError, match="an adapter of its own"):
        blockport.load(source, adapter=tuned[0])

    monkeypatch.setattr(against_transformers, "WHOLE_MODEL_BYTES", 0)
    unheard = blockport.verify(source, tmp_path / "out").checks["independent"]
    assert "The merging of the adapter, since no other code ran the source." in unheard.not_exercised


def test_a_wrong_merge_fails_verification(tuned, saved, tmp_path, monkeypatch):
    monkeypatch.setattr("blockport.converters.formats.huggingface.lora.config.LoraConfig.scale", lambda *_: 1.0)
    with pytest.raises(blockport.VerificationError, match="PEFT"):
        blockport.convert(saved("llama").folder, tmp_path / "out", to="blockport", adapter=tuned[0], verify=True)


def test_the_commands_take_an_adapter(tuned, saved, tmp_path):
    base, flag = str(saved("llama").folder), ["--adapter", str(tuned[0])]
    out, words = (
        str(tmp_path / "out"),
        ["w5 w6", "--max-new-tokens", "6", "--tokenizer", str(write_tokenizer(tmp_path / "t"))],
    )
    assert CliRunner().invoke(app, ["convert", base, out, "--to", "fast-llm", *flag]).exit_code == 0
    assert_loads_as(out, tuned[1])
    assert CliRunner().invoke(app, ["verify", base, out, *flag]).exit_code == 0
    merged, named, plain = (
        CliRunner().invoke(app, ["generate", *each]).stdout
        for each in ([out, *words], [base, *words, *flag], [base, *words])
    )
    assert merged == named != plain


def test_a_pickled_adapter_from_a_compiled_model(tuned, saved, tmp_path):
    shutil.copy(tuned[0] / "adapter_config.json", tmp_path)
    state = {f"_orig_mod.{name}": each for name, each in weights_of(tuned[0]).items()}
    torch.save(state, tmp_path / "adapter_model.bin")
    assert_close(logits_of(blockport.load(saved("llama").folder, adapter=tmp_path)), tuned[1])


@pytest.mark.parametrize("name", ["llama", TIED])
def test_an_adapter_that_grew_the_vocabulary(name, saved, tmp_path):
    expected = save_adapter(saved(name).folder, tmp_path / "adapter", vocabulary=101, target_modules=QV)
    blockport.convert(saved(name).folder, tmp_path / "out", to="hf", adapter=tmp_path / "adapter", verify=True)
    assert_close(logits_of(pretrained(tmp_path / "out")), expected)


@pytest.mark.parametrize(
    ("name", "targets"), [("mixtral", "all-linear"), ("zamba2", "all-linear"), (TIED, ["embed_tokens", "query"])]
)
def test_an_adapter_for_a_native_model(name, targets, saved, tmp_path):
    blockport.convert(saved(name).folder, native := tmp_path / "native", to="blockport")
    expected = save_adapter(native, native, target_modules=targets)
    assert (expected - saved(name).logits).abs().max() > 0.01
    blockport.convert(native, tmp_path / "out", to="blockport")
    assert_loads_as(tmp_path / "out", expected)


def test_an_adapter_on_a_convolution_is_refused(tuned, saved, tmp_path):
    shapes = {"A": (2, 48, 5), "B": (48, 2, 1)}
    factors = {f"model.layers.0.conv.conv.lora_{name}.weight": torch.ones(shape) for name, shape in shapes.items()}
    adapter = altered(tuned[0], tmp_path / "adapter", lambda _: factors, target_modules=["conv.conv"])
    with pytest.raises(blockport.CheckpointError, match=r"conv\.conv is not a linear layer"):
        blockport.load(saved("lfm2").folder, adapter=adapter)


def test_an_adapter_alone_names_the_flag(tuned):
    with pytest.raises(blockport.CheckpointError, match=r"without its base model.*--adapter"):
        blockport.inspect(tuned[0])


def without(part):
    return lambda tensors: {name: each for name, each in tensors.items() if part not in name}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora: the adapter uses DoRA"),
        ({"peft_type": "IA3"}, "found 'IA3'"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"alora_invocation_tokens": [3]}, "alora_invocation_tokens"),
        ({"use_something_new": True}, "use_something_new: this setting is unknown"),
        ({"r": 0}, "r: input should be greater than 0"),
        ({"r": 3}, r"lora_A.weight of shape \[3, 48\], found \[2, 48\]"),
        ({"target_modules": ["q_proj"]}, "v_proj, which PEFT would ignore"),
        ({"layers_to_transform": 0}, "layers.1.self_attn.q_proj, which PEFT would ignore"),
        ({"rank_pattern": {"(": 2}}, "cannot be matched"),
        ({"tensors": without("1.self_attn.q_proj.lora_B")}, "q_proj.lora_B.weight of shape"),
        ({"tensors": without("lora")}, "expected the adapter's tensors, found none"),
        ({"tensors": lambda each: {"base_model.model.score.weight": torch.ones(2, 48), **each}}, "found score.weight"),
        ({"tensors": lambda each: {k.replace(".2.", ".7."): v for k, v in each.items()}}, "some for model.layers.7"),
    ],
)
def test_what_is_not_merged_is_refused_by_name(changes, message, tuned, saved, tmp_path):
    adapter = altered(tuned[0], tmp_path / "adapter", **changes)
    with pytest.raises(blockport.BlockportError, match=message):
        blockport.convert(saved("llama").folder, tmp_path / "out", to="hf", adapter=adapter)
    assert not (tmp_path / "out").exists()


def test_a_pattern_that_would_never_finish_is_refused(tuned, saved, tmp_path, monkeypatch):
    monkeypatch.setattr("blockport.converters.formats.huggingface.lora.config._PATTERN_SECONDS", 0.05)
    adapter = altered(tuned[0], tmp_path / "adapter", rank_pattern={r"(.|.|\w)*\d\d": 2})
    with pytest.raises(blockport.ConfigError, match="cannot be matched"):
        blockport.load(saved("llama").folder, adapter=adapter)


@pytest.mark.slow
def test_a_batch_merges_an_adapter_beside_a_model_and_explains_one_alone(tuned, saved, tmp_path):
    shutil.copytree(tuned[0], tmp_path / "root/alone")
    shutil.copytree(tuned[0], shutil.copytree(saved("llama").folder, tmp_path / "root/both"), dirs_exist_ok=True)
    rows = blockport.batch(tmp_path / "root", tmp_path / "out", to="hf", verify=False).items
    assert [row.status for row in rows] == ["unreadable", "converted"]
    assert "--adapter" in rows[0].error
    assert_loads_as(tmp_path / "out/both", tuned[1])


def test_half_of_an_adapter(tuned, saved, tmp_path):
    source = shutil.copytree(saved("llama").folder, tmp_path / "model")
    shutil.copy(tuned[0] / "adapter_config.json", source)
    with pytest.raises(blockport.CheckpointError, match=r"adapter_model\.safetensors"):
        blockport.inspect(source)
    partial = altered(tuned[0], tmp_path / "partial", without("1.self_attn.q_proj"))
    report = blockport.convert(saved("llama").folder, tmp_path / "out", to="blockport", adapter=partial)
    assert "targets model.layers.1.self_attn.q_proj, but has no factors" in report.warnings[0]


def test_a_shared_block_takes_no_adapter(saved, tmp_path):
    save_adapter(saved("zamba2").folder, tmp_path, target_modules=["0.shared_transformer.self_attn.q_proj"])
    with pytest.raises(blockport.CheckpointError, match="which several layers share"):
        blockport.load(saved("zamba2").folder, adapter=tmp_path)


def test_the_adapter_is_never_overwritten(tuned, saved, tmp_path):
    adapter = shutil.copytree(tuned[0], tmp_path / "adapter")
    with pytest.raises(blockport.OutputError):
        blockport.convert(saved("llama").folder, adapter, to="hf", adapter=adapter, overwrite=True)
    assert (adapter / "adapter_model.safetensors").exists()
