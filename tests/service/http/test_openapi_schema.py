"""schemathesis against the API's own description. BLOCKPORT_FUZZ_SEED chooses other requests."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.checkpoints import lacking

CHECKS = "not_a_server_error,content_type_conformance,response_schema_conformance"
# So that requests get past the lookup of what they name, to the code behind it.
CONFIG = """
[dictionaries]
owner.values = ["team"]
name.values = ["old", "new"]
revision.values = ["main"]
model.values = ["team/old", "team/new", "team/new@main", "team/other"]
file.values = ["metadata.yaml"]
job.values = ["{job}"]

[parameters]
"path.owner" = {{ dictionary = "owner", probability = 0.7 }}
"path.name" = {{ dictionary = "name", probability = 0.7 }}
"path.revision" = {{ dictionary = "revision", probability = 0.6 }}
"path.path" = {{ dictionary = "file", probability = 0.3 }}
"path.id" = {{ dictionary = "job", probability = 0.3 }}
"body.source" = {{ dictionary = "model", probability = 0.8 }}
"body.destination" = {{ dictionary = "model", probability = 0.8 }}
"""


@pytest.mark.slow
def test_no_request_gets_a_server_error_or_an_undeclared_answer(start_server, tmp_path):
    if not (examples := os.environ.get("BLOCKPORT_FUZZ_EXAMPLES")):
        lacking("Set BLOCKPORT_FUZZ_EXAMPLES to the number of requests for each route.")
    server = start_server()
    server.upload_folder("team/old")
    job = server.finished(server.convert("team/old", "team/new").json()["id"])
    (tmp_path / "schemathesis.toml").write_text(CONFIG.format(job=job["id"]))
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json", "--checks", CHECKS]
    command += ["--max-examples", examples, "--seed", os.environ.get("BLOCKPORT_FUZZ_SEED", "0")]

    # Deleting comes last, or there would soon be nothing to ask about.
    for only in ("--exclude-method", "--include-method"):
        done = subprocess.run([*command, only, "DELETE"], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-8000:] + done.stderr
    assert [event for event in server.events if "exception" in event] == []
