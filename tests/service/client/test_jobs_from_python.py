"""`blockport.Client` starts and follows jobs, and so does `blockport job`."""

import datetime
import inspect
import json
import pickle
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import blockport
from blockport.cli.commands.job import start
from blockport.cli.main import app
from blockport.converters.operations.inspection import short_config
from blockport.service.client import client as client_module
from blockport.service.jobs.kinds.registry import KINDS
from support.checkpoints import EXAMPLE

METHODS = {
    "conversion": "convert",
    "edit": "edit",
    "parity-check": "verify",
    "diff": "diff",
    "batch": "batch",
    "import": "import_model",
    "export": "export_model",
}


@pytest.fixture
def client(server):
    with blockport.Client(server.url) as client:
        yield client


@pytest.fixture
def old(client, owner):
    return client.push(str(EXAMPLE), f"{owner}/old").revision.model


@pytest.fixture
def command(server):
    return lambda *arguments: CliRunner().invoke(app, ["job", *arguments, "--server", server.url])


@pytest.mark.parametrize("kind", KINDS)
def test_every_field_of_a_request_is_an_argument_and_a_flag(kind):
    fields = set(KINDS[kind].request.model_json_schema()["properties"])
    assert set(inspect.signature(getattr(blockport.Client, METHODS[kind])).parameters) - {"self"} == fields
    flags = set(inspect.signature(getattr(start, METHODS[kind])).parameters) - {"server", "detach", "as_json"}
    assert flags == fields - {"code_dates"}


def test_results_have_their_kinds_class(client, old, owner, tmp_path):
    options = {"dtype": "bf16", "code_date": datetime.date(2025, 8, 1), "verify": False}
    converted = client.convert(old, f"{owner}/new", to="fast-llm", **options).wait()
    assert converted.report.target == "fast-llm"
    assert client.pull(converted.reference, str(tmp_path / "new")).revision.lineage.options.dtype == "bfloat16"

    edit = client.edit(old, f"{owner}/short", drop_blocks=range(1, 2), check=False)
    client.pull(client.job(edit.id).wait().reference, tmp_path / "short")
    blockport.edit(EXAMPLE, tmp_path / "local", drop_blocks=[1], check=False)
    assert not blockport.diff(tmp_path / "short", tmp_path / "local").differs


def test_an_edits_config_is_read_here(client, old, owner, tmp_path):
    config = short_config(EXAMPLE)
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_blocks": 1}))
    made = client.edit(old, f"{owner}/one", config=tmp_path / "config.json", check=False).wait()
    assert len(client.revision(made.reference).architecture.layout) == 1


def test_refusals_raise_what_they_would_here(client, old, owner):
    with pytest.raises(blockport.UnsupportedTargetError):
        client.convert(old, f"{owner}/new", to="hf:llama")
    with pytest.raises(blockport.UsageError, match="max_shard_size"):
        client.convert(old, f"{owner}/new", to="hf", max_shard_size="lots")
    with pytest.raises(blockport.UsageError, match="cannot be sent as JSON"):
        client.convert(object(), f"{owner}/new", to="hf")
    with pytest.raises(blockport.UsageError, match="BLOCKPORT_HUB_ENDPOINT"):
        client.import_model("hf://a/b", f"{owner}/new")
    with pytest.raises(blockport.RemoteError) as caught:
        client.diff(old, f"{owner}/absent")
    assert pickle.loads(pickle.dumps(caught.value)).code == "not-found"


def test_a_failed_batch_raises_and_keeps_its_rows(client, old, owner, command):
    job = client.batch(f"{owner}/*", destination=owner, suffix="-new", to=["hf:llama"], verify=False)
    with pytest.raises(blockport.RemoteError) as caught:
        job.wait()
    assert (caught.value.code, job.result.items[0].error_type) == ("batch-incomplete", "unsupported-target")
    done = command("follow", job.id)
    assert (done.exit_code, old in done.stdout, "1 of 1 checkpoints failed" in done.stdout) == (1, True, True)


def test_a_job_outlives_a_timeout_and_can_be_cancelled_and_retried(server, client, old, owner, command):
    job = client.job(server.start_frozen(old, f"{owner}/new")[0])
    with pytest.raises(TimeoutError, match="still running"):
        job.wait(0.05)
    assert command("cancel", job.id).stdout == f"Job {job.id} is cancelled.\n"
    with pytest.raises(blockport.RemoteError) as caught:
        job.wait()
    assert caught.value.code == "cancelled"
    assert json.loads(command("retry", job.id, "--json").stdout)["attempt"] == 2
    assert job.refresh().result.model == f"{owner}/new"


@pytest.mark.slow
def test_the_commands_start_follow_and_list(client, old, owner, command, monkeypatch):
    first = command("convert", old, f"{owner}/new", "--to", "fast-llm", "--no-verify", "--detach").stdout.strip()
    followed = command("follow", first)
    assert (followed.exit_code, followed.stdout.splitlines()[-1]) == (0, f"Job {first} succeeded.")
    assert command("edit", old, f"{owner}/short", "--drop-blocks", "1", "--no-check").exit_code == 0
    assert [command("diff", old, f"{owner}/{name}").exit_code for name in ("new", "short")] == [0, 1]

    monkeypatch.setattr(client_module, "_PAGE", 3)
    listed = json.loads(command("list", "--owner", owner, "--json").stdout)
    assert [job["kind"] for job in listed] == ["diff", "diff", "edit", "conversion"]
    assert f"{old} -> {owner}/new" in command("list", "--kind", "conversion", "--limit", "1").stdout


def test_a_client_loads_none_of_the_servers_libraries():
    code = "import sys, blockport; blockport.Client; print(*{'fastapi', 'sqlalchemy', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
