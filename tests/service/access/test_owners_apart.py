"""A token learns nothing of an owner that it may not read, even from what was made of that owner's models."""

import hashlib

import pytest

from support.adapters import save_adapter
from support.checkpoints import EXAMPLE, EXAMPLE_LOGITS
from support.hub_models import build

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def made(guarded, tmp_path_factory):
    """Runs each kind of job from `hush` into `open`. Returns the jobs' ids, and the texts that only `hush` may see."""
    folder = tmp_path_factory.mktemp("apart")
    build("llama").save_pretrained(folder / "base")
    save_adapter(folder / "base", folder / "lora", target_modules=["q_proj"])
    files = [(path.name, path.read_bytes()) for path in EXAMPLE.iterdir()]
    files.append(("hush/logits.safetensors", EXAMPLE_LOGITS.read_bytes()))
    guarded.upload_folder("open/base", folder / "base")
    guarded.upload_folder("open/old")
    hidden = [
        guarded.upload_folder("hush/old"),
        guarded.upload("hush/recorded", files).json(),
        guarded.upload_folder("hush/lora", folder / "lora"),
    ]
    short = f"hush/old@{hidden[0]['revision'][:7]}"
    recording, unverified = "hush/recorded:hush/logits.safetensors", {"to": "fast-llm", "verify": False}
    requests = [
        ("conversions", {"source": short, "destination": "open/converted", **unverified}),
        ("conversions", {"source": "open/base", "destination": "open/merged", "adapter": "hush/lora", **unverified}),
        ("conversions", {"source": "open/old", "destination": "open/checked", "reference": recording, **unverified}),
        ("edits", {"source": short, "destination": "open/edited", "drop_blocks": [0], "check": False}),
        ("parity-checks", {"source": "open/old", "other": short, "reference": recording}),
        ("diffs", {"first": "open/base", "second": short}),
        ("batches", {"models": [short], "destination": "open", "suffix": "-2", **unverified}),
    ]
    jobs = []
    for route, body in requests:
        job = guarded.finished(guarded.http.post(f"/v1/{route}", json=body).raise_for_status().json()["id"])
        assert job["status"] == "succeeded", job["error"]
        jobs.append(job["id"])
    private = [EXAMPLE_LOGITS, folder / "lora/adapter_model.safetensors"]
    hashes = [hashlib.sha256(path.read_bytes()).hexdigest() for path in private]
    return jobs, requests, ["hush", *(each["revision"][:7] for each in hidden), *hashes]


def test_no_answer_names_the_other_owner(guarded, made):
    *_, secrets = made
    urls = ["/", "/jobs", "/activity", "/storage", "/v1/audit", "/v1/storage", "/v1/models"]
    urls += [f"/v1/jobs?{query}" for query in ("", "summary=true", "owner=hush", "owner=open", "kind=diff")]
    for name in ("old", "converted", "merged", "checked", "edited", "old-2"):
        revision = guarded.http.get(f"/v1/models/open/{name}/revisions/main").json()
        url = f"/v1/models/open/{name}/revisions/{revision['revision'][:7]}"
        urls += [url, f"{url}?summary=true", f"/api/models/open/{name}"]
        urls += [f"{url}/files/{file['path']}" for file in revision["files"]]
        urls += [f"/models/open/{name}{page}" for page in ("", "/history", "/config", "/report")]

    with guarded.acting_as(guarded.token("admin", "open")[1]) as http:
        answers = {url: http.get(url).raise_for_status().text for url in urls}

    shown = [
        (url, text[max(at - 80, 0) : at + 80])
        for url, text in answers.items()
        for each in secrets
        if (at := text.find(each)) >= 0
    ]
    assert not shown, "\n".join(map(repr, shown))


def test_jobs_that_read_the_other_owner_can_be_neither_seen_nor_started(guarded, made):
    jobs, requests, _ = made
    with guarded.acting_as(guarded.token("admin", "open")[1]) as http:
        for job in jobs:
            urls = [f"/v1/jobs/{job}{end}" for end in ("", "?summary=true", "/events")]
            urls += [f"/v1/jobs?parent={job}", f"/jobs/{job}", f"/jobs/{job}/report"]
            assert {http.get(url).status_code for url in urls} == {404}
            assert {http.post(f"/v1/jobs/{job}/{action}").status_code for action in ("cancel", "retry")} == {404}
        assert {http.post(f"/v1/{route}", json=body).status_code for route, body in requests} == {403}
        assert http.get("/v1/audit?owner=hush").status_code == 403


def test_a_reader_of_both_starts_nothing(guarded, made):
    jobs, requests, _ = made
    with guarded.acting_as(guarded.token("read", "open", "hush")[1]) as http:
        assert {http.get(f"/v1/jobs/{job}").status_code for job in jobs} == {200}
        assert {http.post(f"/v1/{route}", json=body).status_code for route, body in requests} == {403}
        assert {http.post(f"/v1/jobs/{job}/retry").status_code for job in jobs} == {403}
        assert {http.get(url).status_code for url in ("/v1/audit", "/activity")} == {403}


@pytest.mark.parametrize("field", ["config", "source_config"])
def test_a_config_is_never_a_path_on_the_server(guarded, made, field):
    body = {"source": "open/old", "destination": "open/new", field: str(EXAMPLE / "metadata.yaml")}
    assert guarded.http.post("/v1/edits", json=body).json()["detail"].startswith(field)
