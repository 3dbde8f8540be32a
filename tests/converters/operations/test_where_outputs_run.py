"""`inspect` and the report say where an output runs, and `standalone` changes that."""

from pathlib import Path

import pytest
from typer.testing import CliRunner

import blockport
from blockport.cli.main import app
from blockport.converters.formats.huggingface.families import STOCK, WRITABLE
from blockport.converters.formats.huggingface.requirements import NOT_IN_VERSION_4, runs_in
from support.checkpoints import EXAMPLE

LLAMA = {
    "hidden_size": 8,
    "add_linear_biases": False,
    "embeddings": {"vocab_size": 16},
    "head": {"normalization": {"type": "rms_norm"}},
    "blocks": {
        "only": {
            "mixer": {"type": "attention", "heads": 2, "rotary": {"type": "default"}},
            "mlp": {"gated": True},
            "normalization": {"type": "rms_norm"},
        }
    },
}


def is_standalone(folder):
    return "class LanguageModel" in (folder / "modeling_blockport.py").read_text()


def test_inspect_and_the_report_agree_on_every_target(tmp_path):
    blockport.save(blockport.ModelConfig.parse(LLAMA).get_layer(), tmp_path / "llama")
    for source, needs in ((tmp_path / "llama", "nothing else"), (EXAMPLE, "will need blockport")):
        fits = {name: fit.runs_in for name, fit in blockport.inspect(source).targets.items() if fit.fits}
        assert needs in fits["hf"]
        assert all(fits.values())
        for name in [name for name in fits if not name.startswith("hf:") or "apriel" in name]:
            assert blockport.convert(source, tmp_path / "out", to=name, dry_run=True).runs_in == fits[name]
    stock = blockport.convert(tmp_path / "llama", tmp_path / "out", to="hf", standalone=True)
    assert "modeling_blockport.py" not in stock.files


def test_types_with_their_authors_code_name_what_that_needs():
    for name in WRITABLE.keys() - STOCK.keys():
        assert "mamba-ssm" in runs_in(name)
        assert "GPU" in runs_in(name)


def test_the_types_that_version_4_lacks_are_listed(with_transformers):
    registry = Path(with_transformers(4)["PYTHONPATH"], "transformers/models/auto/configuration_auto.py").read_text()
    assert {name for name in STOCK if f'("{name}",' not in registry} == set(NOT_IN_VERSION_4)


def test_the_command_writes_a_standalone_folder_and_says_what_it_needs(tmp_path):
    result = CliRunner().invoke(app, ["convert", str(EXAMPLE), str(tmp_path / "out"), "--to", "hf", "--standalone"])
    assert "trust_remote_code=True, with nothing else to install" in result.stdout
    assert is_standalone(tmp_path / "out")


@pytest.mark.slow
def test_a_batch_converts_again_when_it_is_asked_for_standalone_folders(tmp_path):
    blockport.convert(EXAMPLE, tmp_path / "root" / "model", to="blockport")
    blockport.batch(tmp_path / "root", tmp_path / "out", to="hf")
    assert not is_standalone(tmp_path / "out" / "model")
    CliRunner().invoke(app, ["batch", str(tmp_path / "root"), str(tmp_path / "out"), "--to", "hf", "--standalone"])
    assert is_standalone(tmp_path / "out" / "model")
    (item,) = blockport.batch(tmp_path / "root", tmp_path / "out", to="hf", standalone=True).items
    assert item.status == "unchanged"
