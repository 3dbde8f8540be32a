"""A conversion can merge an adapter that the zoo stores as a model of its own."""

import hashlib

import blockport
from support.adapters import save_adapter
from support.hub_models import build


def test_an_adapter_of_the_zoo_is_merged_and_named_in_the_lineage(server, owner, refusal, tmp_path):
    build("llama").save_pretrained(base := tmp_path / "base")
    save_adapter(base, tmp_path / "lora", target_modules=["q_proj"])
    server.upload_folder(f"{owner}/base", base)
    adapter = f"{owner}/lora@{server.upload_folder(f'{owner}/lora', tmp_path / 'lora')['revision']}"

    def convert(**fields):
        accepted = server.convert(f"{owner}/base", f"{owner}/new", to="hf", **fields).json()
        return server.finished(accepted["id"])["result"]

    plain, merged = convert(), convert(adapter=f"{owner}/lora")
    assert (plain["report"]["adapter"], merged["report"]["adapter"]) == (None, adapter)
    revision = server.http.get(f"/v1/models/{owner}/new/revisions/{merged['revision']}").json()
    assert revision["lineage"]["adapter"] == adapter
    blockport.convert(base, tmp_path / "local", to="hf", adapter=tmp_path / "lora")
    digest = hashlib.sha256((tmp_path / "local/model.safetensors").read_bytes()).hexdigest()
    assert digest in [file["sha256"] for file in revision["files"]]

    for name in (str(tmp_path / "lora"), "hf://team/model", ""):
        refusal(server.convert(f"{owner}/base", f"{owner}/new", adapter=name), 422, "invalid-request")
    assert "`adapter`" in server.convert(f"{owner}/lora", f"{owner}/new").json()["detail"]
