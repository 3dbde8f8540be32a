"""A request past one of the server's limits is refused, and is told which limit it passed."""

import contextlib
import io
import json
import os
import socket
import tarfile
import time
import zipfile

import pytest

from blockport.service.access.caller import LOCAL_USER
from blockport.service.access.gate import Gate
from blockport.service.infra.errors import TooLargeError
from blockport.service.infra.limits import Limits
from blockport.service.storage.disk.embedded import open_data_dir
from blockport.service.zoo.catalogue import Zoo
from blockport.service.zoo.curation import sweep
from blockport.service.zoo.maintenance import retention
from blockport.service.zoo.names import ModelName
from blockport.service.zoo.schemas import Content
from blockport.service.zoo.uploads import resumable

LIMITS = {
    "MAX_UPLOAD_SIZE": "6MB",
    "MAX_UNPACKED_SIZE": "8MB",
    "MAX_FILES": "5",
    "MAX_HEADER_SIZE": "20KB",
    "MAX_CONFIG_SIZE": "20KB",
    "MAX_NESTING": "10",
    "MAX_REQUEST_SIZE": "10KB",
    "MAX_QUEUED_JOBS": "1",
    "CONCURRENT_JOBS": "1",
}
# The kernel refuses this server any file over 5 MB, as a full disk would.
SMALL_DISK = (
    "-c",
    "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (5_000_000,) * 2); "
    "from blockport.cli.main import main; main()",
)


@pytest.fixture(scope="module")
def limited(new_server):
    variables = {f"BLOCKPORT_{name}": value for name, value in LIMITS.items()}
    with contextlib.closing(new_server(program=SMALL_DISK, **variables).start()) as server:
        yield server


def packed(kind, files):
    buffer = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files:
                archive.writestr(name, content)
    else:
        with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
            for name, content in files:
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return [(f"model.{kind}", buffer.getvalue())]


UPLOADS = {
    "files": ("MAX_FILES", lambda: [(f"{n}.txt", b"") for n in range(6)]),
    "litter in a tar": ("MAX_FILES", lambda: packed("tgz", [(f"._{n}", b"") for n in range(30)])),
    "litter in a zip": ("MAX_FILES", lambda: packed("zip", [(f"._{n}", b"") for n in range(30)])),
    "tar bomb": ("MAX_UNPACKED_SIZE", lambda: packed("tgz", [("a", bytes(9_000_000))])),
    "zip bomb": ("MAX_UNPACKED_SIZE", lambda: packed("zip", [("a", bytes(9_000_000))])),
    "header": ("MAX_HEADER_SIZE", lambda: [("model.safetensors", (30_000).to_bytes(8, "little") + bytes(30_000))]),
    "config": ("MAX_CONFIG_SIZE", lambda: [("config.json", b" " * 30_000)]),
    "deep config": ("MAX_NESTING", lambda: [("config.json", b'{"a":' * 11 + b"1" + b"}" * 11)]),
    "deep folder": ("MAX_NESTING", lambda: [("a.txt", b""), ("a/" * 11 + "b", b"")]),
}


@pytest.mark.parametrize("case", UPLOADS)
def test_an_upload_past_a_limit_is_told_which(limited, refusal, case):
    limit, files = UPLOADS[case]
    assert f"BLOCKPORT_{limit}" in refusal(limited.upload("team/refused", files()), 413, "too-large")
    assert limited.scratch == []


def test_raising_a_limit_is_advised_only_where_it_can_be_raised():
    with pytest.raises(TooLargeError, match=r"Shorten the config\.$"):
        Limits().check("max_config_size", 10**12)
    with pytest.raises(TooLargeError, match=r"Shorten the config, or ask .* to raise the limit\.$"):
        Limits(max_config_size=1000).check("max_config_size", 1001)


def test_a_declared_size_is_refused_before_a_byte_is_sent(limited, refusal):
    url = limited.http.base_url
    with socket.create_connection((url.host, url.port), timeout=120) as connection:
        connection.sendall(
            b"POST /v1/models/team/large/revisions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 6000001\r\n"
            b"Content-Type: multipart/form-data; boundary=x\r\n\r\n"
        )
        assert connection.recv(12) == b"HTTP/1.1 413"
    announced = limited.http.post(
        "/v1/models/team/large/uploads", json={"files": [{"sha256": "0" * 64, "size": 10**7}]}
    )
    assert "MAX_UPLOAD_SIZE" in refusal(announced, 413, "too-large")


def test_a_body_of_unknown_length_is_counted(limited, refusal):
    form = [b'--x\r\nContent-Disposition: form-data; name="files"; filename="._litter"\r\n\r\n', bytes(7_000_000)]
    headers = {"Content-Type": "multipart/form-data; boundary=x"}
    upload = limited.http.post("/v1/models/team/large/revisions", content=iter(form), headers=headers)
    assert "MAX_UPLOAD_SIZE" in refusal(upload, 413, "too-large")
    request = limited.http.post("/v1/conversions", content=iter([b" " * 6000] * 2))
    assert "MAX_REQUEST_SIZE" in refusal(request, 413, "too-large")


def test_a_full_queue(limited, refusal):
    limited.upload_folder("team/old")
    running, _ = limited.start_frozen("team/old", "team/running")
    queued = limited.convert("team/old", "team/queued").json()["id"]

    response = limited.convert("team/old", "team/refused")

    assert "BLOCKPORT_MAX_QUEUED_JOBS" in refusal(response, 429, "queue-full")
    assert "retry-after" in response.headers
    assert limited.convert("team/old", "team/queued").json()["id"] == queued
    for job_id in (queued, running):
        limited.http.post(f"/v1/jobs/{job_id}/cancel")


def test_a_full_disk(limited, example_files, refusal):
    # A zip passes through the scratch disk even on its way to a bucket.
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as packing:
        packing.writestr("large.txt", bytes(5_500_000))
    response = limited.upload("team/full", [("large.zip", archive.getvalue())])

    assert "disk is full" in refusal(response, 507, "storage-failed")
    assert limited.scratch == []
    assert limited.upload("team/full", example_files).status_code == 201


def test_the_defaults_admit_a_terabyte(server, owner):
    one = server.http.post(f"/v1/models/{owner}/vast/uploads", json={"files": [{"sha256": "0" * 64, "size": 10**12}]})
    parts = one.json()["missing"][0]["parts"]
    assert (len(parts), sum(part["size"] for part in parts)) == (10_000, 10**12)


def test_deep_or_odd_json_is_refused(server):
    for body in ("[" * 100_000, json.dumps({"files": {"\ud800": "0" * 64}}), '{"files": {}, "message": "\\ud800"}'):
        response = server.http.post(
            "/v1/models/a/b/commits", content=body, headers={"Content-Type": "application/json"}
        )
        assert response.status_code in (400, 422), response.text


def test_abandoned_uploads_are_swept_and_live_ones_kept(tmp_path):
    model = ModelName("team", "model")
    with open_data_dir(tmp_path) as data:
        zoo = Zoo(data)
        stale, live = (data.blobs.stage(data.scratch, [name.encode()]) for name in ("stale", "live"))
        with data.database.write() as session:
            retention.store(session, data, [stale, live])
            retention.hold(session, model, [stale.sha256], -1)
            retention.hold(session, model, [live.sha256], 3600)
        for name in ("stale", "live"):
            data.parts.write_part(name, 1, 0, [b"part"])
        os.utime(data.parts.root / "stale", (0, time.time() - zoo.limits.upload_seconds - 1))

        sweep(zoo)

        contents = [Content(size=blob.size, sha256=blob.sha256) for blob in (stale, live)]
        missing = resumable.begin(zoo, Gate(data.database, loopback=True), LOCAL_USER, model, contents)
        assert [file.sha256 for file in missing] == [stale.sha256]
        assert [path.name for path in data.blobs.root.glob("*/*")] == [live.sha256]
        assert (data.parts.pieces("stale"), "1" in data.parts.pieces("live")) == ([], True)
