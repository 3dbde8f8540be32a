"""The lists of a report are stored apart. They come back whole, unless a summary is asked for."""

import json
import pickle
import shutil

import pytest
from safetensors.torch import load_file
from sqlalchemy import select

import blockport
from blockport.errors import VerificationError
from blockport.service.access.caller import LOCAL_USER, Caller
from blockport.service.infra.settings import Settings
from blockport.service.jobs.engine.tables import JobRow
from blockport.service.jobs.kinds.conversion import job as conversion
from blockport.service.jobs.kinds.conversion.schemas import ConversionRequest
from blockport.service.storage.disk.embedded import open_data_dir
from blockport.service.storage.reports import Packed, pack, spliced
from blockport.service.storage.tensor_lists import find_tensors
from blockport.service.storage.workspace import Workspace
from blockport.service.zoo.catalogue import Zoo
from blockport.service.zoo.tables import ReportRow
from support.checkpoints import EXAMPLE
from support.service.pages import Page
from support.service.zoos import store_example


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return blockport.convert(EXAMPLE, tmp_path_factory.mktemp("report") / "out", to="fast-llm", dry_run=True)


def test_lists_of_many_blocks_come_back_whole_and_name_no_private_revision(report):
    private, public = (f"{owner}/model@{'a' * 40}" for owner in ("secret", "ours"))
    move = report.tensor_moves[0].model_copy(update={"target": 'a "line"\nbreak, é', "sources": [private, public]})
    large = report.model_copy(update={"tensor_moves": [move] * 12_000})

    packed = pack(large)

    assert (packed.summary.tensor_moves, packed.summary.config_changes, packed.summary.files) == ([], [], large.files)
    assert packed.unpack() == large
    document, reader = packed.summary.model_dump(mode="json"), Caller("id", "name", "read", frozenset(["ours"]))
    pieces = list(spliced(document, [(document, packed.lists)], reader.conceal_json))
    assert max(map(len, pieces)) < 1.1 * 2**20 < sum(map(len, pieces))
    assert b"".join(pieces).decode() == large.model_dump_json().replace(private, "private")


def test_every_route_gives_the_whole_report_and_the_summary_only_when_asked(server, owner, report):
    server.upload_folder(f"{owner}/old")
    job = server.finished(server.convert(f"{owner}/old", f"{owner}/new").json()["id"])
    whole, revision = job["result"]["report"], f"/v1/models/{owner}/new/revisions/main"
    assert whole["tensor_moves"] == report.model_dump(mode="json")["tensor_moves"] != []

    def reports(**params):
        events = server.http.get(f"/v1/jobs/{job['id']}/events", params=params).text
        jobs = [
            server.http.get(f"/v1/jobs/{job['id']}", params=params).json(),
            *server.http.get("/v1/jobs", params=params | {"owner": owner}).json()["items"],
            json.loads(events.removeprefix("data:")),
        ]
        stored = server.http.get(revision, params=params).json()["reports"]
        return [each["report"] for each in (*(each["result"] for each in jobs), *stored)]

    assert reports() == [whole] * 4
    assert reports(summary=True) == [whole | {"tensor_moves": [], "config_changes": [], "dropped": []}] * 4
    assert server.http.put(f"/v1/models/{owner}/new/card", content="Hello").json()["reports"][0]["report"] == whole
    copied = server.convert(f"{owner}/old", f"{owner}/copy").json()["result"]["report"]
    assert copied["tensor_moves"] == whole["tensor_moves"]
    assert whole["tensor_moves"][0]["target"] in Page(server.http.get(f"/models/{owner}/copy/tensors")).text
    with server.database() as database, database.read() as session:
        result = session.scalar(select(JobRow.result).filter_by(id=job["id"]))
        stored = [result["report"], *session.scalars(select(ReportRow.report).filter_by(kind="conversion"))]
    assert not any(each["tensor_moves"] for each in stored)


def test_a_large_model_is_listed_and_queued_without_reading_its_headers(tmp_path, monkeypatch):
    monkeypatch.setattr(conversion, "_MOST_TENSORS_TO_REHEARSE", 1)
    with open_data_dir(tmp_path) as data:
        zoo = Zoo(data)
        revision = store_example(zoo, "team/old")

        def plan(to):
            request = ConversionRequest(source="team/old", destination="team/new", to=to, verify=False)
            return conversion.CONVERSION.plan(zoo, Settings(), LOCAL_USER, request)

        with pytest.raises(blockport.BlockportError, match="cannot hold"):
            plan("hf:llama")
        shutil.rmtree(data.blobs.root)

        assert plan("fast-llm").inputs == [revision.reference]
        found, total = find_tensors(zoo.tensor_list(revision.reference), "NORM", 1, 2)
    stored = {name: each for path in EXAMPLE.glob("*.safetensors") for name, each in load_file(path).items()}
    assert (len(found), total) == (2, sum("norm" in name for name in stored))
    assert [(each.shape, each.nbytes) for each in found] == [
        (list(stored[each.name].shape), stored[each.name].nbytes) for each in found
    ]


def test_the_report_of_a_failed_check_leaves_its_process_packed(report, tmp_path):
    def fail():
        raise VerificationError("It failed.", report)

    with pytest.raises(VerificationError) as caught:
        Workspace(tmp_path, None).visit(fail)

    error = pickle.loads(pickle.dumps(caught.value))
    assert (str(error), error.report.tensor_moves) == ("It failed.", [])
    assert Packed(error.report, error.lists).unpack() == report
