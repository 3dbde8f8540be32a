"""Every change is in the audit trail and in the log, under the name of whoever asked for it."""

import json

import pytest

from blockport.service.access.tokens import Tokens
from blockport.service.changes.trail import record


@pytest.fixture
def member(guarded, owner):
    """Makes a token of this name for the test's owner, and acts with it."""

    def acting_as(name, rights="admin", owners=(owner,)):
        with guarded.database() as database:
            return guarded.acting_as(Tokens(database).create(name, rights, owners)[1])

    return acting_as


def trail(server, **filters):
    """Oldest first."""
    return server.http.get("/v1/audit", params=filters).json()["items"][::-1]


def deeds(server, **filters):
    return [(change["actor"], change["action"]) for change in trail(server, **filters)]


def test_changes_through_rest_the_pages_and_the_hub_protocol_name_their_token(guarded, owner, member):
    model = f"{owner}/old"
    with member("ann") as http:
        first = guarded.upload_folder(model)
        guarded.upload_folder(model)  # This changes nothing.
        http.put(f"/v1/models/{model}/tags/v1", json={"revision": "main"})
        assert http.put(f"/v1/models/{model}/tags/v2", json={"revision": "absent"}).status_code == 404
    with member("bob") as http:
        http.post(f"/models/{model}/card", data={"card": "Hello"})
        http.post(f"/models/{model}/tag", data={"tag": "v2"})
        http.post("/api/repos/create", json={"name": model})  # It exists.
        http.delete(f"/api/models/{model}/tag/v1")
        line = {"key": "file", "value": {"path": "note", "content": "aGk="}}
        http.post(f"/api/models/{model}/commit/main", content=json.dumps(line))
        authors = [each["created_by"] for each in http.get(f"/v1/models/{model}/revisions").json()["items"]]
    with member("cy") as http:
        deletion = http.delete(f"/v1/models/{model}/revisions/{first['revision']}")
        http.request("DELETE", "/api/repos/delete", json={"name": model})
        changes = trail(guarded)

    assert authors == ["bob", "bob", "ann"]
    assert [(change["actor"], change["action"]) for change in changes] == [
        *(("ann", action) for action in ("model.created", "revision.published", "tag.set")),
        *(("bob", action) for action in ("revision.published", "tag.set", "tag.deleted", "revision.published")),
        *(("cy", action) for action in ("revision.deleted",) * 3 + ("model.deleted",)),
    ]
    assert changes[7]["subject"] == f"{model}@{first['revision']}"
    assert changes[7]["request_id"] == deletion.headers["x-request-id"]
    logged = [event for event in guarded.events if event.get("subject", "").startswith(model)]
    fields = ("actor", "action", "subject", "token_id", "request_id")
    assert [[event[name] for name in fields] for event in logged] == [
        [each[name] for name in fields] for each in changes
    ]


def test_a_job_acts_for_whoever_started_it_and_lists_filter_by_owner_and_kind(guarded, owner, member):
    guarded.upload_folder(f"{owner}-other/old")
    with member("ann", "write", [owner, f"{owner}-other"]) as http:
        job_id, _ = guarded.start_frozen(f"{owner}-other/old", f"{owner}/new")
    with member("bob", "write", [owner, f"{owner}-other"]):
        guarded.http.post(f"/v1/jobs/{job_id}/cancel")
        guarded.http.post(f"/v1/jobs/{job_id}/retry")
        job = guarded.finished(job_id)
        body = {"models": [f"{owner}-other/old"], "destination": owner, "to": "fast-llm", "verify": False}
        batch = guarded.finished(http.post("/v1/batches", json=body).json()["id"])

    def listed(**filters):
        return [(each["kind"], each["created_by"]) for each in http.get("/v1/jobs", params=filters).json()["items"]]

    http = guarded.http
    assert http.get(f"/v1/models/{owner}/new").json()["latest"]["created_by"] == "ann"
    assert http.get(f"/v1/models/{owner}/old").json()["latest"]["created_by"] == "bob"
    assert listed(owner=owner.upper()) == [("conversion", "bob"), ("batch", "bob"), ("conversion", "ann")]
    assert listed(owner=f"{owner}-other", kind="batch") == [("batch", "bob")]
    assert listed(owner=f"{owner}-none") == []
    assert http.get("/v1/jobs", params={"kind": "other"}).status_code == 422
    assert deeds(guarded, owner=owner)[:6] == [
        ("ann", "job.created"),
        ("bob", "job.cancelled"),
        ("bob", "job.retried"),
        ("ann", "model.created"),
        ("ann", "revision.published"),
        ("ann", "job.succeeded"),
    ]
    converted, child, parent = trail(guarded, owner=owner, action="job.succeeded")
    assert converted["details"]["revision"] == f"{owner}/new@{job['result']['revision']}"
    assert (child["details"]["parent"], parent["subject"]) == (batch["id"], batch["id"])
    assert child["details"]["revision"].startswith(f"{owner}/old@")
    assert deeds(guarded, owner=f"{owner}-other", actor="ann") == []


def test_only_an_owners_admins_see_its_changes_and_only_admins_of_all_see_tokens(guarded, owner, member, refusal):
    guarded.http.post("/api/repos/create", json={"name": f"{owner.upper()}/one"})
    guarded.http.post("/api/repos/create", json={"name": f"{owner}/two"})
    made = guarded.command("token", "create", owner, "--owner", owner)
    (change,) = guarded.http.get("/v1/audit", params={"limit": 1}).json()["items"]
    assert (change["actor"], change["action"], change["details"]["name"]) == ("operator", "token.created", owner)
    assert json.loads(made.stderr.splitlines()[0])["actor"] == "operator"
    assert made.stdout.strip() not in json.dumps(change) + made.stderr

    with member("ann") as http:
        first = http.get("/v1/audit", params={"limit": 1}).json()
        second = http.get("/v1/audit", params={"limit": 1, "cursor": first["next_cursor"]}).json()
        refusal(http.get("/v1/audit", params={"owner": "another"}), 403, "forbidden")
    with member("bob", "write") as http:
        assert "`admin`" in refusal(http.get("/v1/audit"), 403, "forbidden")
    assert [page["items"][0]["subject"] for page in (first, second)] == [f"{owner}/two", f"{owner.upper()}/one"]
    assert second["next_cursor"] is None


def test_a_change_that_is_rolled_back_is_neither_listed_nor_logged(guarded, owner, caplog):
    def delete(name, *, fail):
        with guarded.database() as database, database.write() as session:
            record(session, "model.deleted", name, [owner])
            session.flush()
            if fail:
                raise InterruptedError

    caplog.set_level("INFO", "blockport")
    with pytest.raises(InterruptedError):
        delete("undone", fail=True)
    delete("done", fail=False)
    assert [change["subject"] for change in trail(guarded, owner=owner)] == ["done"]
    assert caplog.messages == ["model.deleted done by unknown"]
