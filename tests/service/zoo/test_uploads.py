"""An upload gives the same revision however it is packed, and a bad one leaves nothing behind."""

import gzip
import hashlib
import io
import re
import socket
import stat
import tarfile
import zipfile
import zlib
from types import SimpleNamespace

import inflate64
import psutil
import pytest

from blockport.service.zoo.uploads.form import read_form


def tar(files, mode="w"):
    """A file's content may be a tar member type, for a link or a device."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode, format=tarfile.GNU_FORMAT) as archive:
        for name, content in files:
            member = tarfile.TarInfo(name)
            if content in (tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE, tarfile.DIRTYPE):
                member.type, member.linkname, content = content, "metadata.yaml", b""
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files:
            archive.writestr(name, content)
    return buffer.getvalue()


def piped_zip(files):
    """Each member's size follows its content, since the writer cannot go back to the header."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(SimpleNamespace(write=buffer.write, flush=buffer.flush), "w") as archive:
        for name, content in files:
            archive.writestr(name, content)
    return buffer.getvalue()


def explorer_zip(files):
    """Compressed with Deflate64, which zipfile cannot write: the files are stored, and their headers corrected."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files:
            deflater = inflate64.Deflater()
            archive.writestr(name, deflater.deflate(content) + deflater.flush())
            member = archive.getinfo(name)
            member.compress_type, member.file_size, member.CRC = 9, len(content), zlib.crc32(content)
    return buffer.getvalue()


def zip_link():
    member = zipfile.ZipInfo("link")
    member.external_attr = (stat.S_IFLNK | 0o777) << 16
    return member, b"metadata.yaml"


def inside(folder, files):
    return [(folder + name, content) for name, content in files]


def flip(content, index):
    return content[:index] + bytes([content[index] ^ 0xFF]) + content[index:][1:]


MAC_JUNK = [("__MACOSX/run/._metadata.yaml", b"x"), ("run/.DS_Store", b"x"), ("._run", b"x")]
PACKINGS = {
    "files": lambda files: files,
    "dropped folder": lambda files: [*inside("run/", files), ("run/Thumbs.db", b"x")],
    "tar": lambda files: [("model.tar", tar([(".", tarfile.DIRTYPE), *inside("./", files)]))],
    "tar.gz in folders": lambda files: [("model.TAR.GZ", tar(inside("runs/100/", files), "w:gz"))],
    "tar.xz": lambda files: [("model.tar.xz", tar(files, "w:xz"))],
    "piped tar": lambda files: [("-", tar(files))],
    "piped zip": lambda files: [("-", piped_zip(files))],
    "macOS zip": lambda files: [("run.zip", zipped([("run/", b""), *inside("run/", files), *MAC_JUNK]))],
    "large Windows zip": lambda files: [("run.zip", explorer_zip(files))],
    "Windows zip": lambda files: [("run.zip", zipped([("run\\", b""), *inside("run\\", files)]))],
}


@pytest.mark.parametrize("packing", PACKINGS)
def test_every_packing_gives_the_same_revision(server, owner, example_files, packing):
    response = server.upload(f"{owner}/model", PACKINGS[packing](example_files))

    assert response.status_code == 201, response.text
    revision = response.json()
    assert re.fullmatch("[0-9a-f]{40}", revision["revision"])
    assert revision["files"] == [
        {"path": name, "size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
        for name, content in example_files
    ]
    assert revision["architecture"]["path"] == f"{owner}/model@{revision['revision']}"
    assert revision["architecture"]["targets"]["fast-llm"]["fits"]
    assert server.http.get(response.headers["location"]).json() == revision


BAD_UPLOADS = {
    "parent folder": (lambda files: [*files, ("../escape", b"x")], "leads out"),
    "absolute name": (lambda files: [("a.tar", tar([*files, ("/escape", b"x")]))], "leads out"),
    "Windows parent": (lambda files: [("a.zip", zipped([*files, ("a\\..\\..\\escape", b"x")]))], "leads out"),
    "drive letter": (lambda files: [("a.zip", zipped([*files, ("C:/escape", b"x")]))], "leads out"),
    "control character": (lambda files: [("a.tar", tar([*files, ("a\nb", b"x")]))], "control characters"),
    "not UTF-8": (lambda files: [("a.tar", tar([*files, ("a\udcff", b"x")]))], "UTF-8"),
    "long name": (lambda files: [*files, ("a" * 300, b"x")], "over 255"),
    "symbolic link": (lambda files: [("a.tar", tar([*files, ("link", tarfile.SYMTYPE)]))], "'link'"),
    "hard link": (lambda files: [("a.tar", tar([*files, ("link", tarfile.LNKTYPE)]))], "'link'"),
    "pipe": (lambda files: [("a.tar", tar([*files, ("pipe", tarfile.FIFOTYPE)]))], "'pipe'"),
    "link in a zip": (lambda files: [("a.zip", zipped([*files, zip_link()]))], "'link'"),
    "twice": (lambda files: [*files, files[0]], "two files"),
    "file and folder": (lambda files: [*files, ("metadata.yaml/a", b"x")], "both as a file"),
    "archive and more": (lambda files: [("a.tar", tar(files)), ("README.md", b"x")], "follows the archive"),
    "empty archive": (lambda files: [("a.zip", zipped([]))], "no files"),
    "7z": (lambda files: [("run.7z", b"7z\xbc\xaf\x27\x1c")], "pack them as one of .tar"),
    "piped zstd": (lambda files: [("-", b"\x28\xb5\x2f\xfd")], "pack them as one of .tar"),
    "7z named as a zip": (lambda files: [("run.zip", b"7z\xbc\xaf\x27\x1c")], "pack them as one of .tar"),
    "archive in an archive": (lambda files: [("a.zip", zipped([("a.tar", tar(files))]))], "Send that one"),
    "not an archive": (lambda files: [("a.tar", b"<html>")], "damaged"),
    "tar cut in a file": (lambda files: [("a.tar", tar(files)[:20_000])], "damaged"),
    "tar cut between files": (lambda files: [("a.tar", tar([("a", b""), *files])[:512])], "damaged"),
    "gzip checksum": (lambda files: [("a.tgz", flip(gzip.compress(tar(files)), -6))], "damaged"),
    "Deflate64 checksum": (lambda files: [("a.zip", flip(explorer_zip(files), 20_000))], "damaged"),
    "vast tar header": (lambda files: [("a.tar", tar([("a" * 2_000_000, b"x")]))], "header of over"),
    "cut zip": (lambda files: [("a.zip", zipped(files)[:-30])], "damaged"),
    "zip checksum": (lambda files: [("a.zip", flip(zipped(files), 20_000))], "damaged"),
}


@pytest.fixture
def leaves_nothing(server, owner):
    blobs = server.blobs
    yield
    server.wait_for(lambda: not server.scratch)
    assert server.blobs == blobs
    assert server.http.get("/v1/models", params={"owner": owner}).json()["items"] == []


@pytest.mark.usefixtures("leaves_nothing")
@pytest.mark.parametrize("case", BAD_UPLOADS)
def test_bad_uploads(server, owner, example_files, refusal, case):
    spoil, mention = BAD_UPLOADS[case]
    assert mention in refusal(server.upload(f"{owner}/model", spoil(example_files)), 422, "invalid-upload")


@pytest.mark.usefixtures("leaves_nothing")
def test_damaged_checkpoints(server, owner, example_files, refusal):
    metadata, (shard, weights) = example_files

    def detail(files):
        return refusal(server.upload(f"{owner}/model", files), 422, "invalid-checkpoint")

    assert shard in detail([metadata, (shard, weights[:-100])])
    assert shard in detail([metadata])
    assert f"{owner}/model" in detail([("notes.txt", b"not a checkpoint")])


@pytest.mark.usefixtures("leaves_nothing")
def test_bad_forms(server, owner, example_files, refusal):
    url = f"/v1/models/{owner}/model/revisions"
    whole = server.http.build_request("POST", url, files=[("files", file) for file in example_files])
    headers = {"Content-Type": whole.headers["content-type"]}

    def detail(**request):
        return refusal(server.http.post(url, **request), 422, "invalid-upload")

    assert "multipart/form-data" in detail(content=b"bytes")
    assert "closing boundary" in detail(content=whole.read()[:-50], headers=headers)
    assert "multipart body" in detail(content=b"bytes", headers=headers)
    assert "'file'" in detail(files={"file": example_files[0]})
    assert "files=@" in detail(files={"files": (None, "model.tar")})
    assert "code_date" in refusal(
        server.upload(f"{owner}/model", example_files, code_date="May"), 422, "invalid-request"
    )
    assert "model name" in refusal(server.upload(f"{owner}/a..b", example_files), 422, "invalid-request")


@pytest.mark.usefixtures("leaves_nothing")
def test_an_abandoned_upload(server, owner):
    url, blobs, logged = server.http.base_url, server.blobs, len(server.log)
    with socket.create_connection((url.host, url.port)) as connection:
        connection.sendall(
            f"POST /v1/models/{owner}/model/revisions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999999\r\n"
            "Content-Type: multipart/form-data; boundary=x\r\n\r\n"
            '--x\r\nContent-Disposition: form-data; name="files"; filename="a.bin"\r\n\r\n'.encode()
            + bytes(60_000_000)
        )
        server.wait_for(
            lambda: server.blobs != blobs or any(path.is_file() and path.stat().st_size for path in server.scratch)
        )
    server.wait_for(lambda: not server.scratch)
    assert "Traceback" not in server.log[logged:]


def test_a_large_upload_is_not_held_in_memory(server, owner, example_files, tmp_path):
    size = 192 * 2**20
    process = psutil.Process(server.process.pid)
    before = process.memory_info().rss
    memory = []

    class Watched(io.BufferedReader):
        def read(self, count=-1):
            memory.append(process.memory_info().rss)
            return super().read(count)

    with (tmp_path / "large").open("wb") as file:
        file.truncate(size)
    with Watched(io.FileIO(tmp_path / "large")) as large:
        response = server.upload(f"{owner}/model", [*example_files, ("large.txt", large)])

    assert response.json()["size"] > size
    assert max(memory) - before < size / 2


@pytest.mark.parametrize("block_size", [1, 7, 1000])
def test_the_form_reader_does_not_depend_on_where_blocks_end(block_size):
    files = {"empty": b"", "near miss": b"\r\n--boundar\r\n\r\n-", "é": bytes(range(256))}
    head = '--boundary\r\nContent-Disposition: form-data; name="files"; filename="{}"\r\n\r\n'
    body = b"".join(head.format(name).encode() + content + b"\r\n" for name, content in files.items())
    body += b"--boundary--\r\n"
    blocks = (body[start : start + block_size] for start in range(0, len(body), block_size))

    parts = read_form("multipart/form-data; boundary=boundary", blocks)

    assert {part.filename: b"".join(part.content) for part in parts} == files


def test_the_form_reader_takes_unquoted_parameters_whole():
    body = b"--===1===\r\nContent-Disposition: form-data; name=files; filename=run/a.txt\r\n\r\nx\r\n--===1===--\r\n"
    parts = read_form("multipart/form-data; boundary====1===", iter([body]))
    assert [(part.filename, b"".join(part.content)) for part in parts] == [("run/a.txt", b"x")]
