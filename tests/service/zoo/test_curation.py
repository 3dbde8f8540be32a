"""Tags, cards, search, reused conversions and deleting."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.checkpoints import fixture


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def test_tags_move_and_main_follows_the_newest(server, owner, example_files, refusal):
    url = f"/v1/models/{owner}/model"
    first, second = (
        server.upload(f"{owner}/model", [*example_files, ("note", note)]).json()["revision"] for note in (b"1", b"2")
    )

    def tag(name, revision):
        return server.http.put(f"{url}/tags/{name}", json={"revision": revision})

    assert tag("stable", first).json()["tags"] == {"main": second, "stable": first}
    assert server.http.get(f"{url}/revisions/stable/files/note").content == b"1"
    assert tag("stable", "main").json()["tags"] == {"main": second, "stable": second}
    for name in ("main", second, "a..b"):
        refusal(tag(name, first), 422, "invalid-request")
    refusal(tag("v1", "absent"), 404, "not-found")
    tag("v1", first)
    assert server.http.delete(f"{url}/tags/v1").status_code == 204
    refusal(server.http.delete(f"{url}/tags/v1"), 404, "not-found")

    assert server.http.delete(f"{url}/revisions/{second}").status_code == 204
    assert server.http.get(url).json()["tags"] == {"main": first}
    server.http.delete(f"{url}/revisions/{first}")
    assert server.http.get(url).json()["latest"] is None


def test_uploading_the_newest_revision_again_adds_nothing(server, owner):
    assert server.upload_folder(f"{owner}/model") == server.upload_folder(f"{owner}/model")


def test_search_by_what_the_newest_revision_is(server, owner, refusal):
    server.upload_folder(f"{owner}/mamba")
    mamba = server.upload_folder(f"{owner}/mamba", fixture("legacy/hybrid_m").checkpoint)
    hybrid = server.upload_folder(f"{owner}/hybrid")

    def found(**query):
        items = server.http.get("/v1/models", params={"owner": owner} | query).json()["items"]
        return [model["id"].partition("/")[2] for model in items]

    assert mamba["mixers"] == ["attention", "mamba"]
    assert found(mixer="attention") == found(format="fast_llm") == found(parity="unverified") == ["hybrid", "mamba"]
    assert found(mixer=["attention", "mamba"]) == found(max_size=mamba["size"]) == ["mamba"]
    assert found(mixer="mamba_2") == found(min_parameters=hybrid["parameters"]) == ["hybrid"]
    assert found(mixer="%") == found(parity="passed") == found(format="hf") == found(min_size="1GB") == []
    for query in ({"min_size": "lots"}, {"min_size": "inf"}, {"max_parameters": 10**30}, {"search": "\0"}):
        refusal(server.http.get("/v1/models", params=query), 422, "invalid-request")


def test_equal_conversions_share_a_job_and_then_its_result(server, owner, refusal):
    source = server.upload_folder(f"{owner}/old")
    job_id, child = server.start_frozen(f"{owner}/old", f"{owner}/new")
    with ThreadPoolExecutor(4) as pool:
        equal = pool.map(lambda _: server.convert(f"{owner}/old@main", f"{owner}/NEW").json()["id"], range(4))
        assert set(equal) == {job_id}
    other = server.convert(f"{owner}/old", f"{owner}/new", dtype="bf16").json()
    assert other["id"] != job_id
    server.http.post(f"/v1/jobs/{other['id']}/cancel")
    for route in ("", "/revisions/main"):
        assert "job" in refusal(server.http.delete(f"/v1/models/{owner}/old{route}"), 409, "conflict")
    child.resume()
    result = server.finished(job_id)["result"]

    again = server.convert(f"{owner}/old", f"{owner}/new").json()
    assert (again["status"], again["result"], again["warnings"]) == ("succeeded", result, [])
    assert server.history(f"{owner}/new") == [result["revision"]]

    copy = server.convert(f"{owner}/old", f"{owner}/copy").json()["result"]
    assert copy["report"]["destination"] == f"{owner}/copy@{copy['revision']}"

    carded = server.http.put(f"/v1/models/{owner}/new/card", content="# Héllo").json()
    assert server.http.get(f"/v1/models/{owner}/new/revisions/main/files/README.md").content == "# Héllo".encode()
    assert [stored["report"] for stored in carded["reports"]] == [result["report"]]
    assert "`main` stays" in server.convert(f"{owner}/old", f"{owner}/new").json()["warnings"][0]

    assert server.http.delete(f"/v1/models/{owner}/old").status_code == 204
    lineage = server.http.get(f"/v1/models/{owner}/new/revisions/main").json()["lineage"]
    assert lineage["source"] == f"{owner}/old@{source['revision']}"
    refusal(server.http.post(f"/v1/jobs/{other['id']}/retry"), 404, "not-found")


def test_deleting_frees_only_what_nothing_else_uses(server, owner, example_files, refusal):
    shared, own, awaited = (f"{owner} {use}".encode() for use in ("shared", "own", "awaited"))
    server.upload(f"{owner}/one", [*example_files, ("a", shared), ("b", own), ("c", awaited)])
    server.upload(f"{owner}/two", [*example_files, ("a", shared)])
    assert server.announce(f"{owner}/three", awaited) == []

    assert server.http.delete(f"/v1/models/{owner}/one").status_code == 204

    refusal(server.http.get(f"/v1/models/{owner}/one"), 404, "not-found")
    assert [sha256(content) in server.blobs for content in (shared, own, awaited)] == [True, False, True]
    assert server.commit(f"{owner}/three", [*example_files, ("c", awaited)]).status_code == 201
    for name in ("two", "three"):
        server.http.delete(f"/v1/models/{owner}/{name}")
    assert not server.blobs & {sha256(shared), sha256(awaited)}


@pytest.mark.slow
def test_uploads_racing_with_deletions_stay_whole(server, owner, example_files):
    files = [*example_files, ("shared", owner.encode())]

    def churn(name):
        for _ in range(8):
            assert server.upload(f"{owner}/{name}", files).status_code == 201
            assert server.http.get(f"/v1/models/{owner}/{name}/revisions/main/files/shared").text == owner
            assert server.http.delete(f"/v1/models/{owner}/{name}").status_code == 204

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(churn, "abc"))
    assert sha256(owner.encode()) not in server.blobs
