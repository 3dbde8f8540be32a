"""Webhooks reach a receiver that checks them with the Standard Webhooks library."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import standardwebhooks

from blockport.errors import UsageError
from blockport.service.changes import delivery
from blockport.service.changes.trail import record
from blockport.service.changes.webhooks import Webhooks
from blockport.service.storage.disk.embedded import open_data_dir


class Receiver(ThreadingHTTPServer):
    """It answers with each of `statuses` once, and then with `status`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/hook"
        self.requests, self.statuses, self.status = [], [], 204

    def accepted(self, secret):
        verifier = standardwebhooks.Webhook(secret)
        return [verifier.verify(body, headers) for status, headers, body in list(self.requests) if status == 204]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        status = self.server.statuses.pop(0) if self.server.statuses else self.server.status
        self.server.requests.append((status, dict(self.headers), self.rfile.read(int(self.headers["content-length"]))))
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def receiver():
    with Receiver() as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.slow
def test_a_published_revision_and_an_ended_job_arrive_signed_despite_a_refusal(guarded, owner, receiver):
    guarded.upload_folder(f"{owner}-other/old")
    secret = guarded.command("webhook", "add", receiver.url, "--owner", owner.upper()).stdout.strip()
    receiver.statuses = [500]
    guarded.http.put(f"/v1/models/{owner}-other/old/card", content="Another owner's revision")
    job = guarded.finished(guarded.convert(f"{owner}-other/old", f"{owner}/new").json()["id"])
    guarded.wait_for(lambda: len(receiver.accepted(secret)) == 2)

    with guarded.database() as database:
        webhooks = Webhooks(database)
        guarded.wait_for(lambda: webhooks.all()[0].waiting == 0)
        webhooks.remove(webhooks.all()[0].id)
    messages = {message["type"]: message["data"] for message in receiver.accepted(secret)}
    published, ended = messages["revision.published"], messages["job.succeeded"]
    assert published["subject"] == ended["details"]["revision"] == f"{owner}/new@{job['result']['revision']}"
    assert (published["job"], ended["subject"], ended["actor"]) == (job["id"], job["id"], "tester")
    (_, refused, body), *later = receiver.requests
    assert [each for _, headers, each in later if headers["webhook-id"] == refused["webhook-id"]] == [body]
    with pytest.raises(standardwebhooks.WebhookVerificationError):
        standardwebhooks.Webhook(secret).verify(body + b" ", refused)
    assert secret not in guarded.log + guarded.http.get("/v1/audit").text


def test_a_redirect_is_not_followed_and_a_message_is_given_up_in_the_end(tmp_path, receiver, monkeypatch, caplog):
    monkeypatch.setattr(delivery, "MAX_ATTEMPTS", 3)
    receiver.status = 307
    with open_data_dir(tmp_path) as data:
        webhooks = Webhooks(data.database)
        for address in ("", "file:///hook", "127.0.0.1/hook"):
            with pytest.raises(UsageError, match="must look like"):
                webhooks.add(address, None)
        webhook_id, _ = webhooks.add(receiver.url, None)

        def send(first_delay):
            with data.database.write() as session:
                record(session, "job.failed", "job", ["team"])
                record(session, "tag.set", "No webhook hears of this.", ["team"])
            delivery.Courier(data.database, first_delay).send_due(webhook_id)
            return len(receiver.requests), webhooks.all()[0].waiting, webhooks.all()[0].error

        assert send(0) == (3, 0, None)
        assert "given up" in caplog.messages[-1]
        assert send(3600) == (4, 1, "It answered with status 307.")
        webhooks.remove(webhook_id)
        assert webhooks.all() == []


@pytest.mark.slow
def test_retries_survive_a_killed_server(start_server, receiver):
    server, receiver.status = start_server(), 503
    secret = server.command("webhook", "add", receiver.url).stdout.strip()
    revision = server.upload_folder("team/old")["revision"]
    server.wait_for(lambda: "will be sent again" in server.log)
    server.kill()
    (listed,) = json.loads(server.command("webhook", "list", "--json").stdout)
    assert (listed["waiting"], listed["error"]) == (1, "It answered with status 503.")

    receiver.status = 204
    (message,) = server.start().wait_for(lambda: receiver.accepted(secret))

    assert (message["data"]["subject"], message["data"]["actor"]) == (f"team/old@{revision}", "local")
    assert server.command("webhook", "remove", listed["id"]).returncode == 0
    assert "No webhook has that id" in server.command("webhook", "remove", listed["id"]).stderr
