"""An owner's storage is measured, held to its quota, and pruned."""

import datetime
import hashlib
import json

import pytest

from blockport.errors import UsageError
from blockport.service.infra.errors import NotFoundError
from blockport.service.infra.settings import Settings
from blockport.service.storage.opening import open_beside_server
from blockport.service.zoo.maintenance.pruning import prune


def use(server, owner):
    return next(each for each in server.http.get("/v1/storage").json()["owners"] if each["owner"] == owner)


def tokenizer(size):
    """Files that can be stored alone, and have this many bytes."""
    return [("vocab.json", b'{"a": 0}'.ljust(size))]


def pruned(server, owner, days=0, *, dry_run=False):
    with open_beside_server(server.settings) as data:
        return prune(data, datetime.timedelta(days=days), [owner], dry_run=dry_run)


def test_an_owners_size_counts_each_of_its_files_once(guarded, owner):
    for model, size in ((f"{owner}/a", 100), (f"{owner}/a", 30), (f"{owner.upper()}/b", 100), (f"{owner}-2/a", 100)):
        guarded.upload(model, tokenizer(size))
    guarded.http.post("/api/repos/create", json={"name": f"{owner}/empty"})

    with guarded.acting_as(guarded.token("read", owner)[1]) as http:
        owners = http.get("/v1/storage").json()["owners"]

    assert owners == [{"owner": owner, "models": 3, "revisions": 3, "size": 130, "quota": None}]
    assert use(guarded, f"{owner}-2")["size"] == 100


def test_a_quota_refuses_uploads_and_jobs_until_room_is_made(guarded, owner, refusal):
    assert guarded.upload("cramped/a", tokenizer(1000)).status_code == 201
    assert guarded.upload("CRAMPED/b", tokenizer(1000)).status_code == 201
    guarded.upload_folder(f"{owner}/old")
    blobs = guarded.blobs

    assert "BLOCKPORT_QUOTAS" in refusal(guarded.upload("cramped/c", tokenizer(10)), 413, "quota-exceeded")
    announced = guarded.http.post("/v1/models/cramped/c/uploads", json={"files": [{"sha256": "0" * 64, "size": 1}]})
    refusal(announced, 413, "quota-exceeded")
    refusal(guarded.convert(f"{owner}/old", "cramped/c"), 413, "quota-exceeded")
    edit = {"source": f"{owner}/old", "destination": "cramped/c", "vocab_size": 10**6}
    refusal(guarded.http.post("/v1/edits", json=edit), 413, "quota-exceeded")
    batch = {"models": [f"{owner}/old"], "destination": "cramped", "to": "fast-llm", "verify": False}
    (item,) = guarded.finished(guarded.http.post("/v1/batches", json=batch).json()["id"])["result"]["items"]

    assert item["error_type"] == "quota-exceeded"
    assert guarded.job(item["job"])["progress"] is None  # It wrote nothing.
    assert use(guarded, "cramped") == {"owner": "cramped", "models": 2, "revisions": 2, "size": 1000, "quota": 1000}
    guarded.wait_for(lambda: guarded.blobs <= blobs)
    for name in "ab":
        guarded.http.delete(f"/v1/models/cramped/{name}")
    assert guarded.upload("cramped/c", tokenizer(10)).status_code == 201


def test_quotas_are_read_strictly(monkeypatch):
    monkeypatch.setenv("BLOCKPORT_QUOTAS", "Team=1.5GB, *=0")
    assert Settings.load().quotas == {"team": 1_500_000_000, "*": 0}
    for wrong in ("2TB", "team=1,5GB", "team=much", "team=1,Team=2", "a/b=1", "team=-1"):
        monkeypatch.setenv("BLOCKPORT_QUOTAS", wrong)
        with pytest.raises(UsageError, match="BLOCKPORT_QUOTAS cannot be"):
            Settings.load()


@pytest.mark.slow
def test_pruning_spares_what_is_tagged_newest_recent_or_read_by_a_job(guarded, owner, example_files):
    model, notes = f"{owner}/old", [f"{owner} {number}".encode() for number in range(5)]
    made = [guarded.upload(model, [*example_files, ("note", note)]).json()["revision"] for note in notes]
    plain, shared, tagged, read, newest = made
    guarded.http.put(f"/v1/models/{model}/tags/v1", json={"revision": tagged})
    for note in (notes[1], b""):
        guarded.upload(f"{owner}-other/old", [*example_files, ("note", note)])
    job_id, _ = guarded.start_frozen(f"{model}@{read}", f"{owner}/new")
    blobs = guarded.blobs

    recent, planned = pruned(guarded, owner, 1), pruned(guarded, owner, dry_run=True)
    assert (recent.revisions, recent.too_recent) == ([], 2)
    assert (planned.revisions, planned.freed) == ([f"{model}@{plain}", f"{model}@{shared}"], len(notes[0]))
    assert (guarded.history(model), guarded.blobs) == (made[::-1], blobs)
    done = guarded.command("storage", "prune", "--older-than", 0, "--owner", owner, "--json")
    guarded.http.post(f"/v1/jobs/{job_id}/cancel")

    assert json.loads(done.stdout) == planned.model_dump() | {"dry_run": False}
    assert guarded.history(model) == [newest, read, tagged]
    assert blobs - guarded.blobs == {hashlib.sha256(notes[0]).hexdigest()}
    assert len(guarded.history(f"{owner}-other/old")) == 2
    deletions = guarded.http.get("/v1/audit", params={"owner": owner, "actor": "operator"}).json()["items"]
    assert [change["subject"] for change in deletions[::-1]] == planned.revisions
    with pytest.raises(NotFoundError, match="No model has the owner"):
        pruned(guarded, f"{owner}-mistyped")


def test_a_written_card_still_outlasts_conversions_after_pruning(guarded, owner, example_files):
    guarded.upload(f"{owner}/old", [*example_files, ("README.md", b"The source's card")])
    guarded.upload(f"{owner}/new", [*example_files, ("README.md", b"Written for the output")])
    for target in ("fast-llm", "blockport"):
        guarded.finished(guarded.convert(f"{owner}/old", f"{owner}/new", to=target).json()["id"])
        pruned(guarded, owner)
    assert guarded.http.get(f"/v1/models/{owner}/new/revisions/main/files/README.md").text == "Written for the output"
