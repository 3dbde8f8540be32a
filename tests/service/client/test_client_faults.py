"""blockport's own client, against a server that is silent or away."""

import socket
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from blockport.errors import UnavailableError
from blockport.service.client import connection as client
from blockport.service.http.problems import Problem


@pytest.mark.parametrize(
    ("method", "url"),
    [("GET", "/v1/jobs/1"), ("PUT", "/v1/uploads/parts/1"), ("POST", "/v1/uploads/complete?heartbeat=true")],
)
def test_no_request_waits_for_ever(monkeypatch, method, url):
    monkeypatch.setattr(client, "_SILENT_SECONDS", 0.005, raising=False)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        remote = client.Connection(f"http://127.0.0.1:{silent.getsockname()[1]}")
        with closing(remote), pytest.raises(UnavailableError, match=r"does not answer\. Check"):
            remote.send(method, url)


def test_a_server_that_is_unavailable_gives_its_reason():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(503)
            self.end_headers()
            self.wfile.write(Problem.named(503, "unavailable", "The bucket refuses the credentials.").response().body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        remote = client.Connection(f"http://127.0.0.1:{server.server_port}", retries=0)
        with closing(remote), pytest.raises(client.TransferError, match=r"refuses the credentials\. Run again"):
            remote.revision("team/model")


@pytest.mark.parametrize(("moved", "pauses"), [([0, 0, 0], [0.25, 0.5]), ([0, 5, 3, 5], [0.25, 0.25, 0.5])])
def test_retries_start_anew_only_when_more_bytes_have_moved_than_ever(monkeypatch, moved, pauses):
    slept, seen = [], [0]
    monkeypatch.setattr("time.sleep", slept.append)

    def attempt():
        seen.append(moved[len(seen) - 1])
        raise client.TransferError("Lost")

    with closing(client.Connection("http://127.0.0.1", retries=2)) as remote, pytest.raises(client.TransferError):
        remote.retry(attempt, lambda: seen[-1])
    assert (seen[1:], slept) == (moved, pauses)
