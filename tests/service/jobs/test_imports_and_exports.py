"""Imports and exports, with a second server as the Hub."""

import contextlib
import json
import re
import signal

import pytest

import blockport
from blockport.errors import UsageError
from blockport.service.access.caller import LOCAL_USER
from blockport.service.infra.settings import Settings
from blockport.service.jobs.engine.store import JobStore
from blockport.service.jobs.kinds.registry import KINDS
from support.service.processes import is_gone


@pytest.fixture(scope="module")
def secret(guarded):
    return guarded.token("write", "upstream")[1]


@pytest.fixture(scope="module")
def local(new_server, guarded, secret):
    # The login of the server's user would reach more than the operator's token, were it used.
    server = new_server(
        BLOCKPORT_HUB_ENDPOINT=guarded.url, BLOCKPORT_HUB_TOKEN=secret + "\n", HF_TOKEN=guarded.token("admin")[1]
    )
    with contextlib.closing(server.start()):
        yield server


def run(server, route, **body):
    response = server.http.post(f"/v1/{route}", json=body)
    assert response.status_code == 202, response.text
    return server.finished(response.json()["id"])


@pytest.mark.slow
def test_a_model_goes_to_the_hub_and_comes_back(local, guarded, owner):
    files = local.upload_folder(f"{owner}/old")["files"]

    sent = run(local, "exports", source=f"{owner}/old", destination=f"hf://upstream/{owner}", message="First")
    there = guarded.http.get(f"/v1/models/upstream/{owner}/revisions/main").json()
    assert (there["files"], there["message"]) == (files, "First")
    assert sent["result"] == {"destination": f"hf://upstream/{owner}@{there['revision']}", "removed": []}

    for _ in range(2):
        fetched = run(local, "imports", source=f"upstream/{owner}", destination=f"{owner}/back")
        assert fetched["result"]["source"] == sent["result"]["destination"]
    back = local.http.get(f"/v1/models/{owner}/back/revisions/main").json()
    assert (back["files"], back["format"]) == (files, "fast_llm")
    assert local.history(f"{owner}/back") == [fetched["result"]["revision"]]
    assert local.scratch == []


def test_the_client_exports_and_imports(local, guarded, owner):
    local.upload_folder(f"{owner}/old")
    with blockport.Client(local.url) as client:
        sent = client.export_model(f"{owner}/old", f"upstream/{owner}", private=True, message="First").wait()
        fetched = client.import_model(sent.destination, f"{owner}/back", code_date="2025-08-01").wait()
        back = client.revision(fetched.reference)

        assert back.files == client.revision(f"{owner}/old").files
    assert sent.destination == fetched.source == f"hf://upstream/{owner}@{guarded.history(f'upstream/{owner}')[0]}"
    assert (sent.removed, str(back.code_date)) == ([], "2025-08-01")


def test_an_export_lists_what_it_removed_and_keeps_the_rest(local, guarded, owner, example_files):
    kept = [("model.gguf", b"quantised"), ("training_args.bin", b"arguments")]
    guarded.upload(f"upstream/{owner}", [*example_files, *kept, ("model.safetensors", b"old")]).raise_for_status()
    files = local.upload_folder(f"{owner}/model")["files"]

    job = run(local, "exports", source=f"{owner}/model", destination=f"upstream/{owner}")
    there = guarded.http.get(f"/v1/models/upstream/{owner}/revisions/main").json()["files"]
    assert {file["path"] for file in there} == {file["path"] for file in files} | set(dict(kept))
    assert job["result"]["removed"] == ["model.safetensors"]
    assert "new weights: model.safetensors" in local.http.get(f"/jobs/{job['id']}").text


def test_the_hubs_refusal_fails_the_job_and_shows_no_token(local, guarded, secret, owner):
    guarded.upload_folder(f"{owner}/private")
    job = run(local, "imports", source=f"{owner}/private", destination=f"{owner}/copy")

    assert "refused access" in job["error"]["detail"]
    assert secret not in json.dumps(job) + local.log
    assert not local.has_stored(secret)


def test_an_export_whose_job_was_cancelled_unnoticed_commits_nothing(local, guarded, owner):
    local.upload_folder(f"{owner}/model")
    body = {"source": f"{owner}/model", "destination": f"upstream/{owner}"}
    local.arm()
    job_id = local.http.post("/v1/exports", json=body).json()["id"]
    child = local.frozen_child()
    local.process.send_signal(signal.SIGSTOP)
    try:
        with local.database() as database:
            JobStore(database, KINDS).cancel(LOCAL_USER, job_id)
        child.resume()
        local.wait_for(lambda: f"upstream/{owner}/preupload" in guarded.log)
    finally:
        local.process.send_signal(signal.SIGCONT)

    local.wait_for(lambda: is_gone(child))
    assert guarded.history(f"upstream/{owner}") == []


@pytest.mark.slow
@pytest.mark.parametrize("hub_moves_on", [False, True])
def test_a_retried_import_keeps_the_files_of_the_same_commit(local, guarded, owner, example_files, hub_moves_on):
    source = f"upstream/{owner}"
    guarded.upload(source, [*example_files, ("README.md", b"First")]).raise_for_status()
    local.arm(shards=4)  # Its first question is about earlier runs, and then there is one for each file.
    job_id = local.http.post("/v1/imports", json={"source": source, "destination": f"{owner}/copy"}).json()["id"]
    child = local.frozen_child()
    if hub_moves_on:
        guarded.upload(source, [*example_files, ("README.md", b"Second")]).raise_for_status()
    child.kill()

    assert local.finished(job_id)["status"] == "succeeded"
    assert local.files(f"{owner}/copy") == guarded.files(source)
    downloads = re.findall(rf"GET /{source}/resolve/\w+/\S+\.safetensors ", guarded.log)
    assert len(downloads) == 1 + hub_moves_on


def test_a_request_cannot_choose_the_hub(local, server, guarded, refusal):
    body = {"source": "upstream/model", "destination": "team/copy"}
    for change in ({"endpoint": guarded.url}, {"token": "x"}, {"source": f"{guarded.url}/a/b"}, {"source": "a/../b"}):
        refusal(local.http.post("/v1/imports", json=body | change), 422, "invalid-request")
    assert "BLOCKPORT_HUB_ENDPOINT" in refusal(server.http.post("/v1/imports", json=body), 422, "invalid-request")


@pytest.mark.parametrize(("name", "value"), [("TOKEN", "secret\nvalue"), ("ENDPOINT", "http://me:secret@127.0.0.1")])
def test_a_bad_setting_is_refused_without_being_shown(monkeypatch, name, value):
    monkeypatch.setenv(f"BLOCKPORT_HUB_{name}", value)
    with pytest.raises(UsageError, match=f"BLOCKPORT_HUB_{name}") as caught:
        Settings.load()
    assert "secret" not in str(caught.value)


@pytest.mark.slow
def test_an_import_keeps_the_models_card_unless_it_brings_one(local, guarded, owner, example_files):
    model = f"{owner}/model"

    def card_after_importing(*extra_files):
        guarded.upload(f"upstream/{owner}", [*example_files, *extra_files]).raise_for_status()
        revision = run(local, "imports", source=f"upstream/{owner}", destination=model)["result"]["revision"]
        assert local.history(model)[0] == revision
        assert {name for name, _ in extra_files} <= set(local.files(model))
        return local.http.get(f"/v1/models/{model}/revisions/main/files/README.md").text

    local.upload_folder(model)
    local.http.put(f"/v1/models/{model}/card", content="Written here").raise_for_status()
    assert card_after_importing(("notes.txt", b"1")) == "Written here"
    assert card_after_importing(("README.md", b"From the Hub")) == "From the Hub"
