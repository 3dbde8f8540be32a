"""The server answers its probes, describes its API, and refuses unsafe settings and foreign requests."""

import re
import subprocess
import sys

import pytest

from blockport.errors import UsageError
from blockport.service.infra.settings import Settings
from blockport.service.storage.disk.embedded import open_data_dir


def refused_start(*arguments):
    command = [sys.executable, "-m", "blockport", "serve", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (2, ""), done.stderr
    assert "Traceback" not in done.stderr
    return " ".join(done.stderr.split())


def test_health_and_docs(server):
    assert server.http.get("/healthz").json() == server.http.get("/readyz").json() == {"status": "ok"}
    assert server.http.get("/docs").status_code == 200


def test_not_ready_without_its_storage(server, refusal):
    (folder,) = server.data_dir.glob("fleet-scratch/*" if server.backing else "blobs")
    moved = folder.rename(server.data_dir / "moved")
    try:
        refusal(server.http.get("/readyz"), 503, "unavailable")
        assert server.command("ready", server.url).returncode == 1
    finally:
        moved.rename(folder)
    assert server.command("ready", server.url).returncode == 0


def test_the_schema_is_whole_and_declares_errors_as_problems(server):
    response = server.http.get("/openapi.json")
    schema = response.json()

    assert set(re.findall(r'"#/components/schemas/([^"]+)"', response.text)) <= set(schema["components"]["schemas"])
    for operations in schema["paths"].values():
        for operation in operations.values():
            errors = [each for status, each in operation["responses"].items() if not status.startswith("2")]
            assert {media_type for each in errors for media_type in each["content"]} == {"application/problem+json"}
    upload = schema["paths"]["/v1/models/{owner}/{name}/revisions"]["post"]["requestBody"]
    assert upload["content"]["multipart/form-data"]["schema"]["properties"]["files"]["items"]["format"] == "binary"


def test_a_wrong_method(server, refusal):
    response = server.http.get("/v1/conversions")
    refusal(response, 405, "invalid-request")
    assert response.headers["allow"] == "POST"


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "example.com"},
        {"Host": "127.0.0.1.example.com:8000"},
        {"Host": "localhost:8000@example.com"},
        {"Origin": "https://example.com"},
        {"Origin": "null"},
        {"Host": "localhost:8000", "Origin": "http://localhost:3000"},
    ],
)
def test_foreign_headers_are_refused(server, refusal, headers):
    assert list(headers.values())[-1] in refusal(server.http.get("/v1/models", headers=headers), 403, "forbidden")


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "localhost:9000", "Origin": "http://localhost:9000"},
        {"Host": "[::1]:8000"},
        {"Authorization": "Bearer ignored"},
    ],
)
def test_own_headers_are_accepted(server, headers):
    assert server.http.get("/v1/models", headers=headers).status_code == 200


@pytest.mark.slow
def test_without_tokens_it_listens_only_on_loopback(tmp_path):
    assert "blockport token create" in refused_start("--host", "0.0.0.0", "--port", 0, "--data-dir", tmp_path / "data")
    assert not (tmp_path / "data").exists()


def test_a_busy_port(server, tmp_path):
    assert "--port" in refused_start("--port", server.http.base_url.port, "--data-dir", tmp_path)


@pytest.mark.slow
def test_a_data_directory_serves_one_server(tmp_path):
    with open_data_dir(tmp_path):
        assert "in use by another" in refused_start("--port", 0, "--data-dir", tmp_path)


def test_options_override_variables_and_both_are_checked(monkeypatch):
    monkeypatch.setenv("BLOCKPORT_PORT", "9000")
    assert (Settings.load(port=None).port, Settings.load(port=0).port) == (9000, 0)
    with pytest.raises(UsageError, match="--port cannot be 70000"):
        Settings.load(port=70000)
    monkeypatch.setenv("BLOCKPORT_CONCURRENT_JOBS", "many")
    with pytest.raises(UsageError, match="BLOCKPORT_CONCURRENT_JOBS cannot be 'many'"):
        Settings.load()
