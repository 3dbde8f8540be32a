"""What releases have stored, which every later one must open. Add to tests/frozen, and never change what is there."""

import json
import subprocess
import tarfile

import pytest

import blockport
from blockport.converters.formats.native import FORMAT_VERSION
from blockport.service.storage.disk.embedded import open_data_dir
from support.checkpoints import EXAMPLE_LOGITS, ROOT
from support.editing import assert_recorded
from support.service.backing import program
from support.service.processes import Server

FROZEN = ROOT / "tests" / "frozen"


def named(pattern):
    return pytest.mark.parametrize("path", sorted(FROZEN.glob(pattern)), ids=lambda path: path.name)


def unpack(archive, folder):
    with tarfile.open(archive) as tar:
        tar.extractall(folder, filter="data")


def test_todays_versions_are_among_them(tmp_path):
    with open_data_dir(tmp_path) as data, data.database.engine.connect() as connection:
        schema = connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar()
    names = [f"native-{FORMAT_VERSION}", f"data-dir-{schema}.tar.xz", f"fleet-{schema}.tar.xz"]
    assert [name for name in names if not (FROZEN / name).exists()] == []


@named("native-*")
def test_a_native_checkpoint_computes_what_it_did(path, tmp_path):
    """It has every mixer, experts, a shared block and an extra head. The logits are its own release's."""
    assert_recorded(path / "checkpoint", path / "expected.safetensors")
    blockport.convert(path / "checkpoint", tmp_path / "again", to="blockport")
    assert_recorded(tmp_path / "again", path / "expected.safetensors")


def has_all_of(found, recorded):
    """An answer may gain fields."""
    if isinstance(recorded, dict):
        return all(key in found and has_all_of(found[key], value) for key, value in recorded.items())
    if isinstance(recorded, list):
        return len(found) == len(recorded) and all(map(has_all_of, found, recorded))
    return found == recorded


def only_stored(answer):
    """Leave out what the running code works out again: the sentence about evidence, and parts of an architecture."""
    if isinstance(answer, list):
        return list(map(only_stored, answer))
    if not isinstance(answer, dict):
        return answer
    kept = {key: only_stored(value) for key, value in answer.items() if key != "evidence_detail"}
    if kept.get("architecture"):
        for key in ("targets", "notes", "warnings"):
            del kept["architecture"][key]
    return kept


def check_zoo(server, folder):
    """Each was frozen by killing its server with one job running and one queued."""
    recorded = json.loads((folder / "recorded.json").read_text())
    try:
        server.start().http.headers["Authorization"] = f"Bearer {recorded['token']}"
        for url, answer in recorded["answers"].items():
            assert has_all_of(server.http.get(url).json(), only_stored(answer)), url
        assert server.command("storage", "check").returncode == 0
        assert [server.finished(job_id)["error"] for job_id in recorded["unfinished"]] == [None, None]
        for name in ("current", "running", "queued"):
            (folder / "model.tar").write_bytes(
                server.http.get(f"/v1/models/team/{name}/revisions/main/archive").content
            )
            unpack(folder / "model.tar", folder / name)
            assert_recorded(folder / name, EXAMPLE_LOGITS)
    finally:
        server.close()


@pytest.mark.slow
@named("data-dir-*")
def test_a_data_directory_opens_whole_and_its_jobs_run(path, tmp_path):
    unpack(path, tmp_path)
    check_zoo(Server(tmp_path, BLOCKPORT_DATA_DIR=str(tmp_path / "data")), tmp_path)


@named("fleet-*")
def test_a_fleets_backup_is_restored_as_the_manual_says_and_its_jobs_run(path, backing, tmp_path):
    unpack(path, tmp_path)
    server = Server(tmp_path, backing)
    url, password = (server.variables[f"BLOCKPORT_DATABASE_{name}"] for name in ("URL", "PASSWORD"))
    subprocess.run(
        [program("pg_restore"), "--dbname", url, tmp_path / "zoo.dump"], env={"PGPASSWORD": password}, check=True
    )
    for file in (each for each in (tmp_path / "bucket").rglob("*") if each.is_file()):
        backing.store.client.put(f"{server.zoo_name}/{file.relative_to(tmp_path / 'bucket')}", file.read_bytes())
    check_zoo(server, tmp_path)
