"""A standalone folder is a native checkpoint that also runs with torch and transformers alone."""

import ast
import json
import os
import random
import re
import runpy
import subprocess
import sys
from pathlib import Path
from typing import Literal

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForSequenceClassification

import blockport
from blockport.model.config import GatedConvolutionConfig, MixerConfig, ModelConfig
from support.checkpoints import ROOT, TOLERANCE, fixtures
from support.hybrids import write_hybrid
from support.random_configs import random_config

CODE = "modeling_blockport.py"


@pytest.fixture(scope="module")
def standalone(hybrid, tmp_path_factory):
    folder = tmp_path_factory.mktemp("standalone") / "model"
    blockport.convert(hybrid, folder, to="hf", standalone=True)
    return folder


@pytest.fixture(scope="module")
def code(standalone):
    return runpy.run_path(str(standalone / CODE))


def test_its_own_code_gives_our_logits(standalone, code):
    model, ids = code["BlockportForCausalLM"].from_pretrained(standalone), torch.tensor([[5, 9, 3, 2]])
    assert [each for each in model.modules() if type(each).__module__.startswith("blockport.")] == []
    assert torch.equal(model(ids).logits, blockport.load(standalone)(ids))


@pytest.mark.slow
@pytest.mark.parametrize("fixture", fixtures("fast_llm"), ids=str)
def test_its_own_code_gives_the_logits_that_fast_llm_recorded(fixture, code, tmp_path):
    blockport.convert(fixture.checkpoint, tmp_path / "model", to="blockport", standalone=True)
    model = code["BlockportForCausalLM"].from_pretrained(tmp_path / "model", dtype=torch.float32)
    recorded = load_file(fixture.expected)
    assert_close(model(recorded["input_ids"]).logits, recorded["logits"], atol=TOLERANCE, rtol=0)


@pytest.mark.slow
def test_the_manuals_example_runs(tmp_path):
    page = (ROOT / "docs" / "fine-tuning.md").read_text()
    command, script = (re.search(rf"```{kind}\n(.*?)```", page, re.DOTALL)[1] for kind in ("sh", "python"))
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for arguments in (["-m", *command.split()], ["-c", script]):
        environment = os.environ | {"HF_HOME": str(tmp_path / "home")}
        subprocess.run([sys.executable, *arguments], cwd=tmp_path, env=environment, check=True)
    assert "only with --standalone" in blockport.inspect(tmp_path / "out" / "tuned").notes[0]


@pytest.mark.slow
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("version", [5, 4])
def test_it_runs_and_is_tuned_without_blockport(version, tied, standalone, with_transformers, tmp_path):
    if tied:
        standalone = tmp_path / "tied"
        blockport.convert(write_hybrid(tmp_path / "source", tied=True), standalone, to="blockport", standalone=True)
    command = [sys.executable, Path(__file__).with_name("run_standalone.py"), standalone, tmp_path]
    environment = with_transformers(version) | {"HF_HOME": str(tmp_path / "home")}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]

    found, ours = torch.load(tmp_path / "results.pt"), blockport.load(standalone)
    ids = found["ids"]
    assert found["version"].startswith(f"{version}.")
    assert_close(found["logits"], ours(ids))
    assert found["tokens"][:, 6:].tolist() == ours.generate([ids[0], ids[1, 2:]], max_new_tokens=4)
    assert found["widths"] == [6, 1, 1, 1]
    assert_close(found["hidden"], AutoModel.from_pretrained(standalone)(ids).last_hidden_state)
    classifier = AutoModelForSequenceClassification.from_pretrained(tmp_path / "classifier")
    assert_close(found["scores"], classifier(ids).logits)
    assert (found["tuned"][..., :32] - found["logits"]).abs().max() > 0.01
    assert_close(found["tuned"], blockport.load(tmp_path / "tuned")(ids), atol=1e-4, rtol=0)
    assert (tmp_path / "tuned" / CODE).read_bytes() == (standalone / CODE).read_bytes()


def test_only_the_code_differs_from_a_native_checkpoint(standalone, tmp_path):
    plain = tmp_path / "plain"
    report = blockport.convert(standalone, plain, to="blockport")
    assert [name for name in report.files if (plain / name).read_bytes() != (standalone / name).read_bytes()] == [CODE]
    assert (report.side_files, report.dropped) == ([], [])
    assert "only with --standalone" in report.notes[0]


def test_the_code_imports_nothing_that_transformers_lacks(code):
    package = code["BlockportConfig"].__module__.partition(".")[0]
    unused = ("model/config/schema.py", "model/kernels/triton_kernels/", "model/kernels/mamba_adapter.py")
    inside = {f"{package}/{path}".removesuffix(".py").removesuffix("/__init__") for path in code["SOURCES"]}
    imported = set()
    for path, source in code["SOURCES"].items():
        tree = ast.parse("" if path.startswith(unused) else source)
        # The errors name the converters' reports only as types.
        for node in tree.body if path == "errors.py" else ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                imported |= {getattr(node, "module", each.name).replace(".", "/") for each in node.names}
    outside = {name.partition("/")[0] for name in imported - inside}
    assert outside - sys.stdlib_module_names == {"numpy", "torch", "transformers"}


def test_configs_resolve_as_they_do_with_pydantic(code):
    for seed in range(15):
        stated = random_config(random.Random(seed))
        ours, theirs = ModelConfig.parse(stated).resolve(), code["BlockportConfig"](**stated).resolved
        assert type(theirs) is not ModelConfig
        assert json.dumps(theirs.model_dump(), sort_keys=True) == json.dumps(ours.model_dump(), sort_keys=True)
        assert list(theirs.tensors()) == list(ours.tensors())


@pytest.mark.parametrize(
    ("mixer", "message"),
    [
        ({"type": "attention", "window": 4}, r"blocks\.a\.mixer\.window: unknown key"),
        ({"type": "attention", "heads": "2"}, r"mixer\.heads: should be a valid int"),
        ({"type": "attention", "window_size": 0}, r"mixer\.window_size: should satisfy gt=0"),
        ({"type": "attention", "heads": 4, "head_groups": 3}, "must be a multiple"),
        ({"type": "stochastic"}, r"mixer\.mixers: this key is required"),
        ({"type": "newer"}, "expected one of"),
    ],
)
def test_a_wrong_config_is_refused_without_pydantic(code, mixer, message):
    with pytest.raises(Exception, match=message) as refusal:
        code["BlockportConfig"](hidden_size=8, embeddings={"vocab_size": 4}, blocks={"a": {"mixer": mixer}})
    assert refusal.type.__name__ == "ConfigError"


def test_what_cannot_stand_alone_is_refused(hybrid, tmp_path, monkeypatch):
    for target in ("fast-llm", "hf:apriel2_text"):
        with pytest.raises(blockport.UsageError, match="cannot be standalone"):
            blockport.convert(hybrid, tmp_path / "out", to=target, standalone=True)
    monkeypatch.setattr(MixerConfig, "variants", dict(MixerConfig.variants))

    class Mine(GatedConvolutionConfig):
        type: Literal["mine"] = "mine"

    config = {"hidden_size": 8, "embeddings": {"vocab_size": 4}, "blocks": {"a": {"mixer": {"type": "mine"}}}}
    blockport.save(ModelConfig.parse(config).get_layer(), tmp_path / "mine")
    with pytest.raises(blockport.UnsupportedTargetError, match="Mine"):
        blockport.convert(tmp_path / "mine", tmp_path / "out", to="blockport", standalone=True)
    assert not (tmp_path / "out").exists()
