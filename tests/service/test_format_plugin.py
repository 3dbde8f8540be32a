"""A format in one file, named by an entry point, works through the command line, REST and the convert form."""

import contextlib
import json
import shutil

import pytest
from safetensors.numpy import load_file

import blockport
from support.checkpoints import EXAMPLE, EXAMPLE_LOGITS, ROOT
from support.service.processes import Server


def install(folder, entry_point):
    """Lay out a package as pip would, and return the folder to put on PYTHONPATH."""
    (info := folder / "toy_format-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: toy-format\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[blockport.formats]\n{entry_point}\n")
    shutil.copy(ROOT / "tests" / "support" / "toy_format.py", folder)
    return str(folder)


@pytest.fixture(scope="module")
def with_toy(tmp_path_factory):
    packages = install(tmp_path_factory.mktemp("packages"), "toy = toy_format:ToyFormat")
    with contextlib.closing(Server(tmp_path_factory.mktemp("server"), PYTHONPATH=packages).start()) as server:
        yield server


def report_of(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.slow
def test_the_command_line_lists_writes_reads_and_finds_it(with_toy, tmp_path):
    toy, run = tmp_path / "runs" / "toy", with_toy.command
    assert " toy." in run("convert", "--help").stdout

    report_of(run("convert", EXAMPLE, toy, "--to", "toy", "--json"))
    assert "EMBEDDINGS.WORD_EMBEDDINGS_WEIGHT" in load_file(toy / "toy.safetensors")
    found = report_of(run("inspect", toy, "--json"))
    assert (found["format"], found["targets"]["toy"]["fits"]) == ("toy", True)

    batch = report_of(run("batch", toy.parent, tmp_path / "back", "--to", "blockport", "--json"))
    assert [(item["path"], item["format"], item["status"]) for item in batch["items"]] == [("toy", "toy", "converted")]
    assert blockport.verify(tmp_path / "back" / "toy", reference=EXAMPLE_LOGITS).verified


def test_rest_declares_it_and_a_job_writes_it(with_toy):
    schemas = with_toy.http.get("/openapi.json").json()["components"]["schemas"]
    assert "toy" in schemas["ConversionRequest-Input"]["properties"]["to"]["enum"]
    with_toy.upload_folder("rest/old")

    job = with_toy.finished(with_toy.convert("rest/old", "rest/new", to="toy").json()["id"])

    assert job["status"] == "succeeded", job["error"]
    assert with_toy.http.get("/v1/models/rest/new/revisions/main").json()["architecture"]["format"] == "toy"


def test_the_convert_form_offers_it(with_toy):
    with_toy.upload_folder("form/old")
    page = with_toy.http.get("/models/form/old/convert").text
    assert 'name="to" value="toy"' in page
    assert "whose names are in capitals" in page

    sent = with_toy.http.post("/models/form/old/convert", data={"to": "toy", "destination": "form/new"})

    job = with_toy.finished(sent.headers["location"].removeprefix("/jobs/"))
    assert job["status"] == "succeeded", job["error"]
    assert {"toy.json", "toy.safetensors"} <= with_toy.files("form/new").keys()


@pytest.mark.slow
def test_the_zoo_outlives_the_plugin(closing, tmp_path):
    server = closing(Server(tmp_path / "server", PYTHONPATH=install(tmp_path, "toy = toy_format:ToyFormat"))).start()
    server.upload_folder("team/old")
    job = server.finished(server.convert("team/old", "team/new", to="toy").json()["id"])
    server.close()

    server = closing(Server(tmp_path / "server")).start()

    assert server.job(job["id"])["request"]["to"] == "toy"
    assert server.http.get("/v1/models/team/new/revisions/main").json()["lineage"]["options"]["to"] == "toy"
    assert server.http.get("/models/team/old/convert").status_code == 200
    assert server.convert("team/old", "team/other", to="toy").status_code == 422


def test_a_plugin_that_cannot_be_imported_is_named(with_toy, tmp_path):
    done = with_toy.command("inspect", EXAMPLE, PYTHONPATH=install(tmp_path, "broken = toy_format:Missing"))

    assert done.returncode == 2
    assert "toy_format:Missing" in done.stderr
    assert "Traceback" not in done.stderr
