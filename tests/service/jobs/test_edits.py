"""`POST /v1/edits` gives the files of a local edit, as a revision that is never verified against its source."""

from functools import partial

import pytest

import blockport
from blockport.converters.core.report import REPORT_FILE
from blockport.errors import DiskFullError
from blockport.service.access.caller import LOCAL_USER
from blockport.service.jobs.kinds.edit.job import EditRequest
from blockport.service.jobs.kinds.registry import KINDS
from blockport.service.storage.opening import open_beside_server
from blockport.service.zoo.catalogue import Zoo
from support.checkpoints import EXAMPLE

EDIT = {"replace": "1=gdn", "drop_blocks": [0], "seed": 3}


def test_an_edit_becomes_a_revision(server, owner, tmp_path):
    blockport.edit(EXAMPLE, tmp_path / "new", check=False, **EDIT)
    expected = {path.name: path.read_bytes() for path in (tmp_path / "new").iterdir() if path.name != REPORT_FILE}
    source = server.upload_folder(f"{owner}/old")
    body = {"source": f"{owner}/old", "destination": f"{owner}/new", **EDIT}

    job = server.finished(server.http.post("/v1/edits", json=body).json()["id"])

    assert job["status"] == "succeeded", job["error"]
    assert job["result"]["report"]["checks"]["edit"]["max_error"] > 0
    url = f"/v1/models/{owner}/new/revisions/main"
    revision = server.http.get(url).json()
    assert {
        file["path"]: server.http.get(f"{url}/files/{file['path']}").content for file in revision["files"]
    } == expected
    assert revision["lineage"]["source"] == f"{owner}/old@{source['revision']}"
    assert server.http.post("/v1/edits", json=body).json()["result"]["revision"] == revision["revision"]
    assert "Edited from" in server.http.get(f"/models/{owner}/new").text
    assert "derived" in server.http.get(f"/jobs/{job['id']}/report").text

    # That it differs from its source is the point of an edit, and no fault of the revision.
    compared = server.http.post("/v1/parity-checks", json={"source": f"{owner}/new", "other": f"{owner}/old"})
    assert server.finished(compared.json()["id"])["status"] == "failed"
    revision = server.http.get(url).json()
    assert (revision["parity"], revision["evidence"]) == ("unverified", "unverified")


def test_an_edit_that_cannot_work_is_not_queued(server, owner):
    server.upload_folder(f"{owner}/old")
    body = {"source": f"{owner}/old", "destination": f"{owner}/new"}

    beyond, garbled = (server.http.post("/v1/edits", json={**body, "drop_blocks": each}) for each in ("9", "one"))

    assert (beyond.status_code, garbled.status_code) == (422, 422)
    assert "`drop_blocks` names block 9" in beyond.json()["detail"]


def test_an_edit_that_the_disk_cannot_hold_is_not_queued(server, owner, monkeypatch):
    server.upload_folder(f"{owner}/old")
    small, vast = (EditRequest(source=f"{owner}/old", destination=f"{owner}/new", vocab_size=n) for n in (10**3, 10**6))
    with open_beside_server(server.settings) as data:
        monkeypatch.setattr(type(data), "free_space", lambda _: 10**7)
        plan = partial(KINDS["edit"].plan, Zoo(data), server.settings, LOCAL_USER)

        assert plan(small).writes == [owner]
        with pytest.raises(DiskFullError, match="too full for an output of"):
            plan(vast)
