"""The service's refusals name models, files and request fields, and never paths on the server."""

import pickle
import re
import shutil

import pytest

import blockport
from blockport.converters.core.option_names import option
from blockport.converters.runtime.text import load_tokenizer
from blockport.service.storage.disk.blobs import FileBlobs
from blockport.service.storage.workspace import open_workspace
from support.checkpoints import EXAMPLE


@pytest.fixture
def workspace(tmp_path):
    (tmp_path / "scratch").mkdir()
    with open_workspace(tmp_path / "scratch", FileBlobs(tmp_path / "blobs")) as opened:
        yield opened
    assert list((tmp_path / "scratch").iterdir()) == []


def staged(workspace, **changed):
    files = {path.name: path.read_bytes() for path in EXAMPLE.iterdir()} | changed
    return workspace.assemble("team/old@main", {name: workspace.stage([data]) for name, data in files.items()})


def test_a_revision_reads_like_its_folder_after_a_trip_to_another_process(workspace):
    source = pickle.loads(pickle.dumps(staged(workspace)))
    assert workspace.describe(source).model_dump() == blockport.inspect(EXAMPLE).model_dump() | {
        "path": "team/old@main"
    }


def test_refusals_name_the_model_or_the_file(workspace):
    weights = next(EXAMPLE.glob("*.safetensors"))
    with pytest.raises(blockport.CheckpointError, match=f"^{re.escape(weights.name)}: .*truncated"):
        workspace.describe(staged(workspace, **{weights.name: weights.read_bytes()[:-1]}))
    nested = workspace.assemble("team/run", {"export/hf/10/config.json": workspace.stage([b"{}"])})
    with pytest.raises(blockport.CheckpointError, match=r"^team/run: .* such as export/hf/10, "):
        workspace.describe(nested)


def test_a_lost_blob_is_named_by_its_file(workspace):
    source = staged(workspace)
    shutil.rmtree(workspace.root)
    with pytest.raises(blockport.CheckpointError, match=r"^[\w.]+: expected this file, but it is missing"):
        workspace.describe(source)


def test_what_transformers_says_has_no_path_of_the_server(workspace, monkeypatch):
    def refuse(folder, **_):
        raise OSError(f"Cannot load {folder}/vocab.json")

    monkeypatch.setattr("transformers.AutoTokenizer.from_pretrained", refuse)
    with pytest.raises(blockport.CheckpointError, match=r"Cannot load team/old@main/vocab\.json\. .*`tokenizer`"):
        load_tokenizer(workspace.assemble("team/old@main", {"vocab.json": workspace.stage([b"{}"])}))


def test_options_are_fields_only_within_a_workspace(tmp_path):
    with open_workspace(tmp_path, FileBlobs(tmp_path)) as workspace:
        assert option("code_date") == "`code_date`"
    assert workspace.visit(option, "code_date") == "`code_date`"
    assert option("code_date") == "--code-date"
