"""The published config schema, the example configs and the manual's model code all work as written."""

import json
import re
import runpy
import subprocess
import sys

import jsonschema
import pytest
import torch
import yaml
from torch.testing import assert_close

from blockport.model.cache import Cache
from blockport.model.config import MixerConfig, ModelConfig
from blockport.model.config.schema import json_schema
from support.checkpoints import ROOT

MANUAL = (ROOT / "docs" / "model-config.md").read_text()
SCHEMA = json.loads((ROOT / "docs" / "model-config.schema.json").read_text())
HYBRID = ROOT / "examples" / "hybrid.yaml"
CONFIGS = {
    **{path.name: path.read_text() for path in (HYBRID, ROOT / "examples" / "tiny-shared-hybrid.yaml")},
    **{f"manual-{index}": text for index, text in enumerate(re.findall(r"```yaml\n(.*?)```", MANUAL, re.S))},
}


@pytest.mark.slow
def test_the_published_schema_is_current():
    assert json_schema() == SCHEMA, "run: python -m blockport.model.config.schema > docs/model-config.schema.json"


@pytest.mark.parametrize("name", CONFIGS)
def test_the_schema_accepts_the_examples_as_written_and_as_stored(name):
    data, validator = yaml.safe_load(CONFIGS[name]), jsonschema.Draft202012Validator(SCHEMA)
    validator.validate(data)
    validator.validate(ModelConfig.parse(data).resolve().model_dump())
    assert not validator.is_valid({**data, "blocks": {"a": {"mixer": {"type": "mamba", "d_xb": 4}}}})


@torch.no_grad()
def test_the_hybrid_example_runs_and_holds_its_shared_block_once():
    model = ModelConfig.parse(yaml.safe_load(HYBRID.read_text())).get_layer().eval()
    logits = model(torch.randint(32000, (1, 6)))
    assert logits.shape == (1, 6, 32000)
    assert logits.isfinite().all()
    assert model.decoder[3] is model.decoder[7] is model.decoder[11]
    stored = {int(name.split(".")[1]) for name in model.state_dict() if name.startswith("decoder.")}
    assert stored == set(range(12)) - {7, 11}


def test_a_config_lists_its_tensors_without_torch():
    script = (
        "import sys, yaml; from blockport.model.config import ModelConfig;"
        "assert ModelConfig.parse(yaml.safe_load(sys.stdin)).resolve().tensors(); print('torch' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", script], input=HYBRID.read_bytes(), capture_output=True, check=True)
    assert result.stdout.strip() == b"False"


def test_the_training_example_learns():
    _, losses = runpy.run_path(str(ROOT / "examples" / "train_shared_hybrid.py"))["train"](steps=30)
    assert losses[-1] < losses[0] / 3


def test_the_manuals_new_mixer_works(monkeypatch):
    monkeypatch.setattr(MixerConfig, "variants", dict(MixerConfig.variants))
    example = {"__name__": "example"}
    exec(
        re.search(r"## Adding a mixer.*?```python\n(.*?)```", (ROOT / "docs" / "architecture.md").read_text(), re.S)[1],
        example,
    )
    model, ids, cache = example["model"], torch.randint(100, (2, 7)), Cache()
    assert dict(model.named_parameters()).keys() == model.config.tensors().keys()
    assert_close(torch.cat([model(token, cache=cache) for token in ids.split(1, 1)], 1), model(ids))
    assert example["tokens"][1:] == model.generate([[4]], 5)
