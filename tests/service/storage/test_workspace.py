"""The service's refusals name models, files and request fields, and never paths on the server."""

import pytest

from blockport.errors import CheckpointError
from blockport.service.storage.disk.blobs import FileBlobs
from blockport.service.storage.workspace import open_workspace


def test_refusals_speak_of_models_files_and_fields(tmp_path):
    def refuse():
        with open_workspace(tmp_path, FileBlobs(tmp_path)) as workspace:
            source = workspace.assemble("team/old@main", {})
            output = workspace.reserve("team/new")
            raise CheckpointError(f"{source}/a/b.bin in {source}. {output}/c.bin in {output}. Pass --code-date.")

    with pytest.raises(CheckpointError) as caught:
        refuse()

    assert str(caught.value) == "a/b.bin in team/old@main. c.bin in team/new. Pass `code_date`."
    assert list(tmp_path.iterdir()) == []
