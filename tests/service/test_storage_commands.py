"""`blockport storage check` finds damaged blobs, and `blockport storage move` copies a zoo into a fleet."""

import json
import subprocess
import sys

import pytest

from support.service.processes import Server


@pytest.mark.slow
def test_the_check_names_damaged_blobs_and_the_files_that_use_them(start_server, example_files):
    server = start_server()
    extras = [("flipped.txt", b"original"), ("cut.txt", b"all of it"), ("lost.txt", b"here")]
    revision = server.upload("team/model", [*example_files, *extras]).json()["revision"]
    assert "5 stored files" in server.command("storage", "check").stdout
    for name, content in [("flipped.txt", b"0riginal"), ("cut.txt", b"all"), ("lost.txt", None)]:
        sha256 = server.files("team/model")[name]
        if server.backing:
            ((key,),) = server.sql(f"SELECT key FROM blobs WHERE sha256 = '{sha256}'")
            path, client = f"{server.zoo_name}/{key}/000000", server.backing.store.client
            client.put(path, content) if content else client.delete(path)
        else:
            (path := server.data_dir / "blobs" / sha256[:2] / sha256).unlink()
            content and path.write_bytes(content)

    done = server.command("storage", "check", "--json")

    assert done.returncode == 1
    found = {each["files"][0]: each["problem"] for each in json.loads(done.stdout)["damaged"]}
    assert found.keys() == {f"team/model@{revision}:{name}" for name, _ in extras}
    assert "has the hash" in found[f"team/model@{revision}:flipped.txt"]
    assert server.http.get("/v1/models/team/model/revisions/main/files/lost.txt").status_code == 503

    assert len(server.announce("team/model", b"original", example_files[0][1])) == 1
    assert server.upload("team/model", [*example_files, *extras]).json()["revision"] == revision
    assert server.command("storage", "check").returncode == 0
    server.wait_for(lambda: server.blobs == set(server.files("team/model").values()))


def test_a_data_directory_moves_into_a_fleet_whole(backing, closing, tmp_path):
    old = closing(Server(tmp_path / "old", BLOCKPORT_CONCURRENT_JOBS="1"))
    _, secret = old.token("admin")
    old.start().http.headers["Authorization"] = f"Bearer {secret}"
    old.upload_folder("team/old")
    old.finished(old.convert("team/old", "team/new").json()["id"])
    old.http.put("/v1/models/team/new/tags/v1", json={"revision": "main"})
    running, _ = old.start_frozen("team/old", "team/running", shards=2, max_shard_size="20KB")
    queued = old.convert("team/old", "team/queued", to="blockport").json()["id"]
    paths = ["/v1/models/team/new", "/v1/models/team/new/revisions/v1", "/v1/models/team/new/revisions/v1/archive"]
    before = [old.http.get(path).content for path in paths]
    new = closing(Server(tmp_path / "new", backing))
    new.token("read")
    assert "in use by another" in new.command("storage", "move", old.data_dir).stderr
    old.kill()

    done = new.command("storage", "move", old.data_dir)

    assert (done.returncode, "Copied 2 models" in done.stdout) == (0, True), done.stderr
    assert new.start().http.get("/v1/models").status_code == 401
    new.http.headers["Authorization"] = f"Bearer {secret}"
    trail = [change["action"] for change in new.http.get("/v1/audit").json()["items"]]
    assert (trail[trail.index("storage.moved") + 1], trail[-1], "tag.set" in trail) == ("token.created",) * 2 + (True,)
    assert [new.http.get(path).content for path in paths] == before
    assert [new.finished(job_id)["status"] for job_id in (running, queued)] == ["succeeded"] * 2
    assert "resumes after 2 finished shards" in new.log
    new.upload_folder("team/more")
    assert new.command("storage", "check").returncode == 0
    assert "already has models" in new.command("storage", "move", old.data_dir).stderr


@pytest.mark.slow
def test_a_move_knows_every_table_that_a_server_does():
    code = """
from blockport.service.moving import Table
known = set(Table.metadata.tables)
import blockport.service.server
assert known == set(Table.metadata.tables), set(Table.metadata.tables) - known
"""
    subprocess.run([sys.executable, "-c", code], check=True)
