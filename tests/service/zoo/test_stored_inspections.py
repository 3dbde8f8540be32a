"""A stored revision is described as the running code reads it, whichever code stored it."""

import pytest
from sqlalchemy import select

from blockport.converters.core.report import Inspection
from blockport.service.zoo.tables import RevisionRow


def rewrite(server, revision, architecture, error=None, **columns):
    with server.database() as database, database.write() as session:
        row = session.scalars(select(RevisionRow).filter_by(id=revision["revision"])).one()
        row.inspection.architecture, row.inspection.error = architecture, error
        for name, value in columns.items():
            setattr(row, name, value)


@pytest.mark.parametrize("maker", [{}, {"inspected_by": "other code"}], ids=["unnamed", "named"])
def test_a_revision_is_offered_the_targets_of_today(server, owner, maker):
    revision = server.upload_folder(f"{owner}/model")
    older = revision["architecture"] | {"targets": {}, "notes": ["No longer true."]} | maker
    rewrite(server, revision, older)

    assert 'value="fast-llm"' in server.http.get(f"/models/{owner}/model/convert").text
    assert server.http.get(f"/v1/models/{owner}/model/revisions/main").json() == revision


def test_the_running_code_inspects_a_revision_only_once(server, owner):
    revision = server.upload_folder(f"{owner}/model")
    url = f"/v1/models/{owner}/model/revisions/main"
    rewrite(server, revision, revision["architecture"] | {"targets": {}})
    assert Inspection.model_validate(server.http.get(url).json()["architecture"]).targets
    with server.database() as database, database.read() as session:
        stored = session.scalars(select(RevisionRow).filter_by(id=revision["revision"])).one().inspection.architecture

    rewrite(server, revision, stored | {"notes": ["Only in the database."]})

    assert server.http.get(url).json()["architecture"]["notes"] == ["Only in the database."]


@pytest.mark.slow
def test_files_that_older_code_could_not_read_come_to_be_found_by_a_search(start_server):
    server = start_server(BLOCKPORT_UPLOAD_SECONDS="1")
    revision = server.upload_folder("team/model")

    rewrite(server, revision, None, "In no known format.", format=None, parameters=None, mixers="")

    (found,) = server.wait_for(lambda: server.http.get("/v1/models?mixer=attention&format=fast_llm").json()["items"])
    assert found["latest"]["parameters"] == revision["parameters"]
