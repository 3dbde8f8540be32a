"""Every route requires a token with the right owner and the right level of access."""

import json
import re
import time
from types import SimpleNamespace

import pytest
from fastapi.routing import iter_route_contexts

from blockport.service.access.caller import LOCAL_USER
from blockport.service.access.gate import Gate
from blockport.service.access.guard import access_of
from blockport.service.app import create_app
from blockport.service.infra.errors import UnauthorizedError
from blockport.service.storage.disk.embedded import open_data_dir
from blockport.service.zoo.catalogue import Zoo
from support.checkpoints import EXAMPLE

# Every route is refused to strangers unless it is listed here.
OPEN = {"/sign-in", "/sign-out", "/static/{asset}", "/healthz", "/readyz", "/docs", "/openapi.json"}
# These answer any valid token, and must say nothing of other owners.
FOR_ANY_TOKEN = {"GET /v1/models", "GET /v1/jobs", "GET /api/models", "GET /api/whoami-v2", "POST /api/validate-yaml"}
FOR_ANY_TOKEN |= {"POST /v1/configs/migrate", "GET /metrics", "GET /v1/storage", "GET /v1/audit"}
FOR_ANY_TOKEN |= {"GET /", "GET /upload", "GET /jobs", "GET /migrate", "POST /migrate"}
FOR_ANY_TOKEN |= {"GET /batch", "GET /import", "GET /storage", "GET /activity"}
# These learn the owner from their body.
BODIES = {
    "POST /v1/configs/migrate": [{"config": (EXAMPLE / "metadata.yaml").read_text(), "to": "fast-llm"}],
    "POST /v1/conversions": [
        {"source": "victim/old", "destination": "stranger/copy", "to": "fast-llm"},
        {"source": "stranger/own", "destination": "victim/old", "to": "fast-llm"},
        {"source": "stranger/own", "destination": "stranger/copy", "to": "hf", "tokenizer": "victim/old"},
    ],
    "POST /v1/edits": [
        {"source": "victim/old", "destination": "stranger/copy", "drop_blocks": "0"},
        {"source": "stranger/own", "destination": "victim/old", "drop_blocks": "0"},
        {"source": "stranger/own", "destination": "stranger/copy", "drop_blocks": "0", "tokenizer": "victim/old"},
    ],
    "POST /v1/batches": [
        {"models": ["victim/old"], "destination": "stranger", "to": "fast-llm"},
        {"models": ["victim/*"], "destination": "stranger", "to": "fast-llm"},
        {"models": ["stranger/own"], "destination": "victim", "to": "fast-llm"},
        {"models": ["stranger/own"], "destination": "stranger", "suffix": "2", "to": "hf", "tokenizer": "victim/old"},
        {"folder": "/", "destination": "stranger", "to": "fast-llm"},
    ],
    "POST /v1/parity-checks": [
        {"source": "victim/old", "kernels": True},
        {"source": "stranger/own", "other": "victim/old"},
        {"source": "stranger/own", "reference": "victim/old:metadata.yaml"},
    ],
    "POST /v1/diffs": [
        {"first": "victim/old", "second": "stranger/own"},
        {"first": "stranger/own", "second": "victim/old"},
    ],
    "POST /v1/imports": [{"source": "any/model", "destination": "victim/old"}],
    "POST /v1/exports": [{"source": "victim/old", "destination": "any/model"}],
    "POST /api/repos/create": [{"organization": "victim", "name": "other"}, {"name": "victim/old"}],
    "DELETE /api/repos/delete": [{"organization": "victim", "name": "old"}],
}
# The pages send forms in place of JSON.
FORMS = {
    "POST /batch": {"data": {"models": "victim/old", "to": "fast-llm", "destination": "victim", "suffix": "2"}},
    "POST /import": {"data": {"source": "any/model", "destination": "victim/old"}},
    "POST /models/{owner}/{name}/edit": {"data": {"drop_blocks": "0", "destination": "victim/new"}},
    "POST /migrate": {"data": BODIES["POST /v1/configs/migrate"][0]},
    "POST /upload": {"data": {"model": "victim/old"}, "files": {"files": ("metadata.yaml", b"")}},
    "POST /models/{owner}/{name}/convert": {"data": {"to": "fast-llm", "destination": "victim/new"}},
}


@pytest.fixture(scope="module")
def routes(tmp_path_factory):
    with open_data_dir(tmp_path_factory.mktemp("routes")) as data:
        app = create_app(Zoo(data), None, Gate(data.database, loopback=True))
    # A mounted application has no methods, and none of this one's dependencies.
    return [
        SimpleNamespace(method=method, path=route.path, key=f"{method} {route.path}", access=access_of(route.endpoint))
        for route in iter_route_contexts(app.routes)
        for method in route.methods or ["GET"]
    ]


@pytest.fixture(scope="module")
def victim(guarded):
    """A model and a job, and a function that sends a route a request about them."""
    revision = guarded.upload_folder("victim/old")
    guarded.upload_folder("stranger/own")
    job = guarded.finished(guarded.convert("victim/old", "victim/new").json()["id"])
    values = {"owner": "victim", "name": "old", "revision": "main", "path": "metadata.yaml", "id": job["id"]}

    def ask(route, secret, body=None):
        url = re.sub(r"{(\w+)(:\w+)?}", lambda match: values.get(match[1], "1"), route.path)
        with guarded.acting_as(secret) as http:
            return http.request(route.method, url, **FORMS.get(route.key, {"json": body}))

    yield SimpleNamespace(ask=ask, job=job, revision=revision)
    assert guarded.http.get("/v1/models/victim/old/revisions/main").json() == revision


@pytest.mark.slow
def test_every_route_refuses_no_token_and_a_revoked_one(guarded, routes, victim):
    token, revoked = guarded.token("admin")
    guarded.revoke(token)
    assert {route.path for route in routes} > OPEN

    for route in routes:
        for secret in (None, revoked, "bp_" + "0" * 64):
            response = victim.ask(route, secret)
            assert (response.status_code == 401) == (route.path not in OPEN), route.key


def test_every_route_refuses_another_owners_token(guarded, routes, victim):
    _, stranger = guarded.token("admin", "stranger")

    for route in (route for route in routes if route.path not in OPEN):
        for body in BODIES.get(route.key, [None]):
            response = victim.ask(route, stranger, body)
            if route.key in FOR_ANY_TOKEN:
                assert response.status_code == 200, route.key
                assert "victim" not in response.text, route.key
            elif route.key == "POST /example":
                assert response.headers["location"] == "/models/stranger/legacy-hybrid"
            else:
                expected = 401 if route.access.grant else 404 if "/jobs/{id}" in route.path else 403
                assert response.status_code == expected, route.key


@pytest.mark.slow
def test_a_read_token_changes_nothing_and_a_write_token_deletes_nothing(guarded, routes, victim):
    (_, reader), (_, writer) = guarded.token("read"), guarded.token("write", "Victim")
    reading = FOR_ANY_TOKEN | {"POST /api/models/{owner}/{name}/paths-info/{revision}"}

    for route in (route for route in routes if not route.access.grant and route.path not in OPEN):
        body = BODIES.get(route.key, [None])[0]
        changes = route.key not in reading and (route.method not in ("GET", "HEAD") or "write" in route.path)
        for_admins = route.path in ("/v1/audit", "/activity")
        assert (victim.ask(route, reader, body).status_code == 403) == (changes or for_admins), route.key
        if route.method == "DELETE":
            assert (victim.ask(route, writer, body).status_code == 403) == ("/tag" not in route.path), route.key


def test_a_body_is_not_parsed_for_a_stranger(guarded, refusal):
    with guarded.acting_as(None) as http:
        response = http.post("/v1/conversions", content="{", headers={"Content-Type": "application/json"})
    assert "Bearer" in refusal(response, 401, "unauthorized")
    assert response.headers["www-authenticate"] == "Bearer"


def test_knowing_a_hash_grants_nothing(guarded, owner, example_files, refusal):
    files = [*example_files, ("secret.txt", owner.encode())]
    sha256 = guarded.upload(f"{owner}/private", files).json()["files"][-1]["sha256"]
    line = json.dumps({"key": "lfsFile", "value": {"path": "stolen", "oid": sha256}})

    with guarded.acting_as(guarded.token("admin", "stranger")[1]) as http:
        guarded.upload("stranger/thief", example_files)
        (missing,) = guarded.announce("stranger/thief", owner.encode())
        refusal(http.post(missing["complete_url"]), 409, "conflict")
        refusal(guarded.commit("stranger/thief", files), 422, "invalid-upload")
        refusal(http.post("/api/models/stranger/thief/commit/main", content=line), 422, "invalid-upload")
    assert guarded.announce("stranger/thief", owner.encode()) == []


def test_lineage_and_jobs_do_not_name_a_source_to_those_who_cannot_read_it(guarded, victim, owner, refusal):
    job = guarded.convert("victim/old", f"{owner}/public").json()
    url = f"/v1/models/{owner}/public/revisions/main"
    assert guarded.http.get(url).json()["lineage"]["source"].startswith("victim/old@")

    with guarded.acting_as(guarded.token("admin", owner)[1]) as http:
        revision = http.get(url)
        refusal(http.get(f"/v1/jobs/{job['id']}"), 404, "not-found")

    assert revision.json()["lineage"]["source"] == "private"
    assert "victim" not in revision.text


def test_an_upload_url_needs_its_signature_and_ends_with_its_token(guarded, owner, refusal):
    token, secret = guarded.token("write", owner)
    with guarded.acting_as(secret):
        url = guarded.announce(f"{owner}/model", owner.encode())[0]["parts"][0]["url"]
    grant = url.partition("=")[2]

    with guarded.acting_as(None) as http:
        assert http.put(url, content=owner).status_code == 204
        for forged in (url[:-1], url.replace("grant=", "grant=A"), url + "é"):
            assert "signature" in refusal(http.put(forged, content=owner), 401, "unauthorized")
        refusal(http.post(f"/api/xet/{'0' * 32}/v1/shards?grant={grant}"), 401, "unauthorized")
        refusal(http.get("/v1/models", headers={"Authorization": f"Bearer {grant}"}), 401, "unauthorized")
        guarded.revoke(token)
        assert "revoked" in refusal(http.put(url, content=owner), 401, "unauthorized")
        http.get(f"/v1/models?token={secret}")

    guarded.wait_for(lambda: "token=[hidden]" in guarded.log)
    assert secret not in guarded.log
    assert grant.partition(".")[2][:-1] not in guarded.log


def test_a_grant_expires(tmp_path, monkeypatch):
    with open_data_dir(tmp_path) as data:
        gate = Gate(data.database, loopback=True)
        grant = gate.sign(LOCAL_USER, "upload", 60, {"size": 1})
        assert gate.redeem(grant, "upload") == (LOCAL_USER, {"size": 1})
        later = time.time() + 61
        monkeypatch.setattr(time, "time", lambda: later)
        with pytest.raises(UnauthorizedError, match="expired"):
            gate.redeem(grant, "upload")


@pytest.mark.slow
def test_the_first_token_closes_a_running_server_for_good(start_server):
    server = start_server()

    def token(*arguments):
        return server.command("token", *arguments)

    def status(secret):
        with server.acting_as(secret) as http:
            return http.get("/v1/models", headers={"Host": "zoo.example"} if secret else {}).status_code

    assert status(None) == 200
    assert token("create", "ci").returncode == 2
    secret = token("create", "ci", "--rights", "write", "--owner", "Team").stdout.strip()
    assert (status(None), status(secret)) == (401, 200)

    (listed,) = json.loads(token("list", "--json").stdout)
    assert (listed["name"], listed["rights"], listed["owners"]) == ("ci", "write", ["team"])
    with server.acting_as(secret) as http:
        server.upload_folder("team/old")
        job_id, _ = server.start_frozen("team/old", "team/new")
        with http.stream("GET", f"/v1/jobs/{job_id}/events") as events:
            assert token("revoke", listed["id"]).returncode == 0
            assert '"succeeded"' not in events.read().decode()

    assert (status(None), status(secret)) == (401, 401)
    assert not server.has_stored(secret[3:])


def test_only_a_token_for_all_owners_gets_metrics_that_span_owners(guarded):
    def names(*owners):
        with guarded.acting_as(guarded.token("admin" if owners else "read", *owners)[1]) as http:
            return set(re.findall(r"^\w+", http.get("/metrics").text, re.MULTILINE))

    assert names("stranger") == {"blockport_processes"}
    assert names() > {"blockport_stored_bytes", "blockport_queue_depth", "blockport_http_bytes_total"}
