"""The zoo lists models and revisions, and serves their files whole, by range and as archives."""

import hashlib
import io
import tarfile

import pytest


def test_main_moves_and_revisions_stay(server, owner, example_files):
    first = server.upload(f"{owner}/Model", example_files).json()
    blobs = server.blobs
    second = server.upload(f"{owner}/MODEL", [*example_files, ("README.md", owner.encode())]).json()

    model = server.http.get(f"/v1/models/{owner}/model").json()
    assert (model["id"], model["tags"]) == (f"{owner}/Model", {"main": second["revision"]})
    assert model["latest"]["parameters"] == second["architecture"]["parameters"]
    assert server.history(f"{owner}/model") == [second["revision"], first["revision"]]
    assert server.http.get(f"/v1/models/{owner}/model/revisions/{first['revision']}").json() == first
    assert server.blobs - blobs == {hashlib.sha256(owner.encode()).hexdigest()}


def test_search_and_paging(server, owner, refusal):
    for name in ("a_1", "ab1", "c"):
        server.upload_folder(f"{owner}/{name}")

    def page(**query):
        found = server.http.get("/v1/models", params={"owner": owner} | query).json()
        return [model["id"].partition("/")[2] for model in found["items"]], found["next_cursor"]

    names, cursor = page(limit=2)
    server.upload_folder(f"{owner}/late")
    assert (names, page(limit=2, cursor=cursor)) == (["c", "ab1"], (["a_1"], None))
    assert page(limit=4)[1] is None
    assert page(search="A_1")[0] == ["a_1"]
    assert page(search="%")[0] == page(owner=owner[:-1])[0] == []
    assert "cursor" in refusal(server.http.get("/v1/models?cursor=x"), 422, "invalid-request")
    assert "limit" in refusal(server.http.get("/v1/models?limit=0"), 422, "invalid-request")


def test_a_cursor_is_no_row_number_and_outlives_its_row(server, owner, refusal):
    for name in "abc":
        server.upload_folder(f"{owner}/{name}")
    url = f"/v1/models?owner={owner}"
    after_c, after_b = (server.http.get(f"{url}&limit={limit}").json()["next_cursor"] for limit in (1, 2))

    assert len(after_c) == len(after_b)
    assert sum(one != other for one, other in zip(after_c, after_b, strict=True)) > len(after_c) / 2
    for guess in ("1", "1000", after_c[:-2], "0" * len(after_c)):
        assert "first page" in refusal(server.http.get(f"{url}&cursor={guess}"), 422, "invalid-request")
    refusal(server.http.get(f"/v1/jobs?cursor={after_c}"), 422, "invalid-request")

    assert server.http.delete(f"/v1/models/{owner}/b").is_success
    assert [model["id"] for model in server.http.get(f"{url}&cursor={after_b}").json()["items"]] == [f"{owner}/a"]


def test_the_archive_holds_every_file_and_knows_its_length(server, owner, example_files):
    files = dict(example_files) | {f"notes/{'é' * 100}.txt": b"long name", "empty": b""}
    url = server.upload(f"{owner}/model", files.items()).json()["archive_url"]

    response = server.http.get(url)

    with tarfile.open(fileobj=io.BytesIO(response.content)) as archive:
        assert {member.name: archive.extractfile(member).read() for member in archive} == files
    assert int(server.http.head(url).headers["content-length"]) == len(response.content)


def test_files_and_ranges(server, owner, example_files, refusal):
    content = b"<script>0123456789</script>"
    server.upload(f"{owner}/model", [*example_files, ("docs/é page.html", content)])
    url = f"/v1/models/{owner}/model/revisions/main/files/docs/é page.html"

    whole = server.http.get(url)
    assert whole.content == content
    assert whole.headers["content-type"] == "application/octet-stream"
    assert whole.headers["etag"] == f'"{hashlib.sha256(content).hexdigest()}"'
    assert server.http.head(url).headers["content-length"] == str(len(content))

    part = server.http.get(url, headers={"Range": "bytes=8-11"})
    assert (part.status_code, part.content) == (206, b"0123")
    outside = server.http.get(url, headers={"Range": "bytes=999-"})
    refusal(outside, 416, "invalid-request")
    assert outside.headers["content-range"] == f"bytes */{len(content)}"


@pytest.mark.parametrize(
    ("route", "mention"),
    [
        ("other", "no model"),
        ("other/revisions", "no model"),
        ("model/revisions/v2", "no revision or tag 'v2'"),
        ("model/revisions/v2/archive", "no revision or tag 'v2'"),
        ("model/revisions/main/files/absent", "no file 'absent'"),
        ("model/revisions/main/files/..%2F..%2Fblockport.db", "no file '../../blockport.db'"),
        ("model/elsewhere", "no route"),
    ],
)
def test_what_is_missing_is_named(server, owner, refusal, route, mention):
    server.upload_folder(f"{owner}/model")
    assert mention in refusal(server.http.get(f"/v1/models/{owner}/{route}"), 404, "not-found")


def test_a_revision_is_found_only_under_its_own_model(server, owner, refusal):
    revision = server.upload_folder(f"{owner}/one")["revision"]
    server.upload_folder(f"{owner}/two")
    refusal(server.http.get(f"/v1/models/{owner}/two/revisions/{revision}"), 404, "not-found")
