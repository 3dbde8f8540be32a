"""A server takes the checkpoints of Megatron-LM and PyTorch, with their nested folders and dotfiles."""

import pytest
import torch.distributed.checkpoint as dcp

import blockport
from support.checkpoints import TOLERANCE
from support.megatron import GPT, LEGACY, error_of

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
CONFIG = {"hidden_size": 8, "embeddings": {"vocab_size": 9}, "blocks": {"a": {"mixer": {"type": "mamba"}}}}


def files_of(folder):
    return [(str(path.relative_to(folder.parent)), path.read_bytes()) for path in folder.rglob("*") if path.is_file()]


@pytest.mark.slow
@pytest.mark.parametrize("run", [GPT, LEGACY], ids=str)
def test_an_uploaded_run_converts(run, server, owner, tmp_path):
    assert server.upload(f"{owner}/run", files_of(run.checkpoint)).json()["architecture"]["format"] == "megatron"
    for page in ("", "/tensors", "/convert"):
        assert server.http.get(f"/models/{owner}/run{page}").status_code == 200
    with blockport.Client(server.url) as client:
        client.convert(f"{owner}/run", f"{owner}/hf", to="hf", verify=False).wait()
        client.pull(f"{owner}/hf", tmp_path / "hf")
        client.pull(f"{owner}/run", tmp_path / "run")
    assert max(error_of(tmp_path / name, run.expected) for name in ("hf", "run")) < TOLERANCE


def test_bare_weights_get_their_config_from_a_request_or_a_push(server, owner, tmp_path, refusal):
    dcp.save({"model": blockport.ModelConfig.parse(CONFIG).get_layer().state_dict()}, checkpoint_id=tmp_path / "save")
    assert "`source_config`" in server.upload(f"{owner}/bare", files_of(tmp_path / "save")).json()["architecture_error"]
    assert 'name="source_config"' in server.http.get(f"/models/{owner}/bare/convert").text
    refusal(server.convert(f"{owner}/bare", f"{owner}/new"), 422, "ambiguous-checkpoint")
    (tmp_path / "config.json").write_text("{}")
    assert (
        server.convert(f"{owner}/bare", f"{owner}/new", source_config=str(tmp_path / "config.json")).status_code == 422
    )
    with blockport.Client(server.url) as client:
        client.convert(f"{owner}/bare", f"{owner}/new", to="blockport", verify=False, source_config=CONFIG).wait()
        assert client.push(tmp_path / "save", f"{owner}/whole", config=CONFIG).revision.architecture.format == "pytorch"
        assert not client.diff(f"{owner}/whole", f"{owner}/new").wait().report.differs
