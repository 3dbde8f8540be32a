"""A revision can be named as the pages show it, and may hold nothing but a tokenizer."""

import hashlib

from sqlalchemy import update

from blockport.service.zoo.tables import RevisionRow

WORDS = [("vocab.json", b'{"a": 0, "b": 1}'), ("merges.txt", b""), ("README.md", b"Two words")]


def test_a_short_id_names_a_revision_wherever_a_whole_one_does(server, owner, refusal):
    model = f"{owner}/old"
    first = server.upload_folder(model)["revision"]
    second = server.http.put(f"/v1/models/{model}/card", content="New").json()["revision"]
    short, url = first[:8], f"/v1/models/{model}/revisions"

    assert server.http.get(f"{url}/{short}").json()["revision"] == first
    assert first in server.http.get(f"/models/{model}", params={"revision": short}).text
    assert server.http.get(f"/{model}/resolve/{short}/metadata.yaml").headers["x-repo-commit"] == first
    job = server.finished(server.convert(f"{model}@{short}", f"{owner}/new").json()["id"])
    assert job["request"]["source"] == f"{model}@{first}"
    cards = [server.http.put(f"/v1/models/{model}/card?parent={each[:8]}", content="Mine") for each in (first, second)]
    assert [each.status_code for each in cards] == [409, 200]
    for missing in (f"{url}/{first[:6]}", f"/v1/models/{owner}/new/revisions/{short}"):
        refusal(server.http.get(missing), 404, "not-found")

    with server.database() as database, database.write() as session:
        session.execute(update(RevisionRow).filter_by(id=second).values(id=short + second[8:]))
    assert "Several revisions" in refusal(server.http.delete(f"{url}/{short}"), 404, "not-found")
    server.http.put(f"/v1/models/{model}/tags/{short}", json={"revision": short + second[8:]})
    assert server.http.get(f"{url}/{short}").json()["revision"] == short + second[8:]


def test_a_tokenizer_is_stored_by_itself_and_added_to_a_batchs_outputs(server, owner):
    server.upload_folder(f"{owner}/old")
    stored = server.upload(f"{owner}/words", WORDS).json()
    assert "a tokenizer without a model" in stored["architecture_error"]

    body = {"models": [f"{owner}/*"], "destination": f"{owner}-2", "tokenizer": f"{owner}/words"}
    job = server.finished(server.http.post("/v1/batches", json=body | {"to": "hf", "verify": False}).json()["id"])

    assert [(item["path"], item["status"]) for item in job["result"]["items"]] == [(f"{owner}/old", "converted")]
    assert server.files(f"{owner}-2/old")["vocab.json"] == hashlib.sha256(WORDS[0][1]).hexdigest()


def test_a_tokenizer_does_not_excuse_a_broken_checkpoint_and_must_be_sound(server, owner, refusal):
    for name in ("metadata.yaml", "config.json", "pytorch_model.bin", "sub/model.safetensors"):
        assert server.upload(f"{owner}/half", [*WORDS, (name, b"{}")]).status_code == 422, name
    broken = server.upload(f"{owner}/words", [("tokenizer.json", b"{}")])
    assert "expected a vocabulary" in refusal(broken, 422, "invalid-checkpoint")
