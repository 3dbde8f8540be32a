"""The server keeps a vision-language model whole, and converts its language model on request."""

import json

import blockport
from support.editing import copy
from support.service.pages import Page
from support.vision import vision_fixtures, write_vision

[LLAVA] = vision_fixtures("llava")


def test_the_form_offers_the_language_model_and_its_formats(server, web, owner, tmp_path):
    server.upload_folder(model := f"{owner}/seeing", write_vision(tmp_path / "model"))
    assert "Patches of 4" in Page(web.get(f"/models/{model}")).text
    url = f"/models/{model}/convert"
    whole, alone = Page(web.get(url)), Page(web.get(url, params={"text_only": "on"}))
    assert whole.values("input", "type", name="text_only") == ["checkbox"]
    assert "fast-llm-0.3" not in whole.values("input", "value", name="to")
    assert "fast-llm-0.3" in alone.values("input", "value", name="to")

    job = Page(web.post(url, data={"to": "fast-llm-0.3", "destination": f"{owner}/text", "text_only": "on"})).path
    report = server.finished(job.rpartition("/")[2])["result"]["report"]
    assert any("left behind vision_encoder" in note for note in report["notes"])


def test_an_encoder_that_cannot_be_read_is_stored_for_its_language_model(server, web, owner, tmp_path):
    folder = copy(LLAVA.checkpoint, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"]["model_type"] = "clip_vision_model"
    (folder / "config.json").write_text(json.dumps(config))
    revision = server.upload_folder(model := f"{owner}/clip", folder)
    assert revision["architecture"] is None
    assert Page(web.get(f"/models/{model}/convert")).values("button", "value", name="text_only") == ["on"]
    assert "`text_only`" in server.convert(model, f"{owner}/text", to="hf").json()["detail"]

    accepted = server.convert(model, f"{owner}/text", to="hf", text_only=True, verify=False).json()
    revision = server.finished(accepted["id"])["result"]["revision"]
    found = server.http.get(f"/v1/models/{owner}/text/revisions/{revision}").json()["architecture"]
    assert found["parameters"] == blockport.inspect(folder, text_only=True).parameters
