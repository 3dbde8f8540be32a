"""Revisions say who agreed, and an output that was converted elsewhere keeps its evidence if its hashes match."""

import hashlib
import json
import shutil

import pytest

import blockport
from blockport.converters.core.report import REPORT_FILE, Check, ConversionReport, ParityReport, Witness
from blockport.service.zoo.evidence import standing, verdict
from blockport.service.zoo.schemas import StoredReport
from support.checkpoints import EXAMPLE
from support.megatron import GPT


def hashes(folder):
    files = (path for path in folder.iterdir() if path.name != REPORT_FILE)
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evidence") / "new"
    blockport.convert(EXAMPLE, folder, to="fast-llm", verify=True, checksums=True, max_shard_size="1GB")
    return folder


def found(server, owner, **filters):
    items = server.http.get("/v1/models", params={"owner": owner, **filters}).json()["items"]
    return [item["id"].partition("/")[2] for item in items]


def test_a_local_report_lists_hashes_only_when_asked(output, tmp_path):
    expected = {"source": hashes(EXAMPLE), "output": hashes(output), "reference": None}
    assert json.loads((output / REPORT_FILE).read_text())["checksums"] == expected
    assert blockport.verify(EXAMPLE, output, checksums=True).checksums.model_dump() == expected
    assert blockport.convert(EXAMPLE, tmp_path / "new", to="fast-llm").checksums is None


def test_a_batch_converts_again_an_output_that_lacks_the_hashes(tmp_path):
    shutil.copytree(EXAMPLE, tmp_path / "old" / "a")
    runs = [blockport.batch(tmp_path / "old", tmp_path / "new", to="fast-llm", checksums=on) for on in (False, True)]
    assert [run.items[0].status for run in runs] == ["converted", "converted"]
    report = json.loads((tmp_path / "new" / "a" / REPORT_FILE).read_text())
    assert report["checksums"]["output"] == hashes(tmp_path / "new" / "a")


def test_a_servers_conversion_has_evidence_and_checksums(server, owner):
    old = server.upload_folder(f"{owner}/old")
    job = server.finished(server.convert(old["model"], f"{owner}/new", verify=True).json()["id"])
    report, revision = job["result"]["report"], server.http.get(f"/v1/models/{owner}/new/revisions/main").json()
    assert report["checksums"] == {"source": hashes(EXAMPLE), "output": server.files(f"{owner}/new"), "reference": None}
    assert (old["evidence"], revision["evidence"], revision["reported_by_uploader"]) == (
        "unverified",
        "consistent",
        False,
    )
    for sentence in (report["evidence_detail"], revision["evidence_detail"]):
        assert sentence.endswith("`reference` proves the reading, and the server's `BLOCKPORT_JUDGES` the writing.")
    assert (found(server, owner, evidence="consistent"), found(server, owner, evidence="independent")) == (["new"], [])
    page = server.http.get("/", params={"owner": owner, "evidence": "consistent"}).text
    assert (">Consistent</span>" in page, ">Unverified</span>" in page) == (True, False)


def test_an_upload_keeps_its_evidence_and_lineage_as_the_uploaders_word(server, owner, output):
    old = server.upload_folder(f"{owner}/old")
    new = server.upload_folder(f"{owner}/new", output)
    assert (new["evidence"], new["reported_by_uploader"], new["verified"]) == ("consistent", True, False)
    lineage = new["lineage"]
    assert (lineage["source"], lineage["reported_by_uploader"]) == (f"{owner}/old@{old['revision']}", True)
    assert (lineage["options"]["to"], lineage["options"]["max_shard_size"]) == ("fast-llm", 10**9)
    assert found(server, owner, evidence="consistent") == ["new"]
    assert found(server, owner, evidence="consistent", reported_by_uploader=False) == []
    for tab in ("", "/report", "/history"):
        assert "Consistent, reported by the uploader" in server.http.get(f"/models/{owner}/new{tab}").text

    assert server.http.get("/api/models", params={"author": owner, "filter": "evidence:consistent"}).json() == []
    files = [(path.name, path.read_bytes()) for path in output.iterdir()]
    carded = server.upload(f"{owner}/new", [*files, ("README.md", b"# A card")]).json()
    assert (carded["evidence"], carded["reported_by_uploader"], carded["lineage"]) == ("consistent", True, lineage)

    check = server.http.post("/v1/parity-checks", json={"source": new["model"], "other": old["model"]}).json()
    listed = server.finished(check["id"])["result"]["report"]["checksums"]
    assert listed["source"] == hashes(output) | {"README.md": hashlib.sha256(b"# A card").hexdigest()}
    new = server.http.get(f"/v1/models/{owner}/new/revisions/main").json()
    assert (new["evidence"], new["reported_by_uploader"], new["verified"]) == ("consistent", False, True)
    listed = server.http.get("/api/models", params={"author": owner, "filter": "evidence:consistent"}).json()
    assert [model["id"] for model in listed] == [f"{owner}/new"]


def test_only_a_report_of_exactly_these_files_gives_evidence(server, owner, output):
    files = {path.name: path.read_bytes() for path in output.iterdir()}
    weights = next(name for name in files if name.endswith(".safetensors"))
    changes = {
        "flipped": {weights: files[weights][:-1] + bytes([files[weights][-1] ^ 1])},
        "added": {"modeling.py": b"pass"},
        "unhashed": {REPORT_FILE: json.dumps(json.loads(files[REPORT_FILE]) | {"checksums": None}).encode()},
        "cut": {REPORT_FILE: files[REPORT_FILE][:100]},
        "card": {"README.md": b"# A card", REPORT_FILE: b"\xef\xbb\xbf" + files[REPORT_FILE]},
    }
    for name, change in changes.items():
        revision = server.upload(f"{owner}/{name}", list((files | change).items())).json()
        expected = ("consistent", 1) if name == "card" else ("unverified", 0)
        assert (revision["evidence"], len(revision["reports"])) == expected, name
        assert (revision["lineage"] is None) == (name != "card")
    assert "gives no evidence" in server.http.get(f"/models/{owner}/flipped/report").text


def test_lineage_does_not_reveal_what_another_owner_has(guarded, owner, output):
    guarded.upload_folder(f"{owner}-secret/old")
    guarded.upload_folder(f"{owner}/by-admin", output)
    with guarded.acting_as(guarded.token("write", owner)[1]) as http:
        assert guarded.upload_folder(f"{owner}/new", output)["lineage"]["source"] == "folder:legacy-hybrid"
        linked = http.get(f"/v1/models/{owner}/by-admin/revisions/main").json()
    assert (linked["lineage"]["source"], linked["reports"][0]["report"]["checksums"]["source"]) == ("private", {})


def test_other_code_that_ran_only_the_output_does_not_prove_a_conversion(output):
    conversion = ConversionReport.model_validate_json((output / REPORT_FILE).read_text())
    witness = Witness(kind="transformers", code="transformers", side="source", status="passed")
    checks = {
        "logits": Check(status="skipped", detail=""),
        "independent": Check(status="passed", detail="", witnesses=[witness]),
    }
    alone = ParityReport.model_validate(dict(conversion, checks=conversion.checks | checks))

    def weigh(*reports):
        stored = [
            StoredReport(kind="parity", created_at=0, report=report, verdict=verdict(report, "team/old@1"))
            for report in reports
        ]
        return standing(stored, "team/old@1")

    assert (weigh(alone).evidence, weigh(conversion, alone, conversion).evidence) == ("unverified", "independent")
    assert weigh(conversion, alone).detail.startswith("On the output transformers agrees, but blockport's reading")


def test_an_output_finds_the_megatron_run_that_has_other_iterations_too(server, owner, tmp_path):
    def files(folder):
        return [(str(path.relative_to(folder)), path.read_bytes()) for path in folder.rglob("*") if path.is_file()]

    run = server.upload(f"{owner}/run", [*files(GPT.checkpoint), ("iter_0000001/common.pt", b"older")]).json()
    blockport.convert(GPT.checkpoint, tmp_path / "out", to="blockport", checksums=True)
    output = server.upload(f"{owner}/out", files(tmp_path / "out")).json()
    assert output["lineage"]["source"] == "{model}@{revision}".format(**run)
