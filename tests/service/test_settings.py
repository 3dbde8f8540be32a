"""The manual lists the server's settings, and a bad or missing one is named."""

import re

import pytest
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import create_engine

from blockport.errors import UsageError
from blockport.service.infra.settings import Settings
from support.checkpoints import ROOT
from support.service.processes import Process

FLEET = {"DATABASE_URL": "postgresql://me:secret@127.0.0.1/zoo", "BUCKET": "s3://zoo"}


def test_the_manual_lists_exactly_the_settings():
    section = (ROOT / "docs/deployment.md").read_text().partition("## Settings")[2].partition("\n## ")[0]
    names = [
        name
        for row in section.splitlines()
        if row.startswith("| `")
        for name in re.findall(r"`(\w+)`", row.split("|")[1])
    ]
    assert sorted(names) == sorted(name.upper() for name in Settings.model_fields)


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"BUCKET": "s3://zoo"}, "BLOCKPORT_DATABASE_URL must be too"),
        ({"DATABASE_URL": FLEET["DATABASE_URL"]}, "BLOCKPORT_BUCKET must be too"),
        (FLEET | {"DATABASE_URL": "mysql://me:secret@127.0.0.1/zoo"}, "must look like postgresql://"),
        (FLEET | {"DATABASE_URL": "secret"}, "must look like postgresql://"),
        (FLEET | {"DATABASE_URL": "postgresql://me:secret@a:1,b:port/zoo"}, "must look like postgresql://"),
        (FLEET | {"BUCKET": "gs://zoo"}, "BLOCKPORT_BUCKET cannot be 'gs://zoo'"),
        (FLEET | {"BUCKET": "s3://zoo/../other"}, "s3://BUCKET/FOLDER"),
        (FLEET | {"S3_SECRET_ACCESS_KEY": "secret"}, "BLOCKPORT_S3_ACCESS_KEY_ID must be too"),
        (FLEET | {"S3_ENDPOINT": "http://me:secret@127.0.0.1"}, "cannot hold credentials"),
        ({"MAX_JOB_MEMORY": "lots"}, "BLOCKPORT_MAX_JOB_MEMORY cannot be 'lots'"),
        ({"WORKER_TIMEOUT_SECONDS": "0"}, "BLOCKPORT_WORKER_TIMEOUT_SECONDS cannot be"),
    ],
)
def test_a_bad_setting_is_named_and_no_secret_is_shown(monkeypatch, variables, cause):
    for name, value in variables.items():
        monkeypatch.setenv(f"BLOCKPORT_{name}", value)
    with pytest.raises(UsageError, match=re.escape(cause)) as caught:
        Settings.load()
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:p%40ss,word@a.example:5432,b.example:5433/zoo?sslmode=require",
        "postgres://a.example,[::1]:5433,10.0.0.3/zoo?target_session_attrs=primary",
        "postgresql://me@%2Frun%2FPostgres,b.example/zoo",
    ],
)
def test_several_hosts_mean_what_they_do_to_libpq(url):
    parsed = Settings(database_url=url, bucket="s3://zoo").postgres_url
    engine = create_engine(parsed.render_as_string(hide_password=False))  # The queue gets the URL as text.
    _, given = engine.dialect.create_connect_args(engine.url)
    del given["context"]
    assert given == {"target_session_attrs": "read-write"} | conninfo_to_dict(url)


def test_a_misspelt_setting_is_pointed_out(monkeypatch):
    monkeypatch.setenv("BLOCKPORT_CONCURENT_JOBS", "8")
    monkeypatch.setenv("BLOCKPORT_TOKEN", "of a client")
    (warning,) = Settings.load().misspellings()
    assert "Did you mean BLOCKPORT_CONCURRENT_JOBS?" in warning


@pytest.mark.parametrize("arguments", [["worker"], ["serve", "--no-worker"], ["storage", "move", "."]])
def test_a_fleets_commands_say_what_they_need(arguments, tmp_path):
    done = Process(tmp_path, []).command(*arguments)
    assert (done.returncode, "BLOCKPORT_DATABASE_URL and BLOCKPORT_BUCKET" in done.stderr) == (2, True)
