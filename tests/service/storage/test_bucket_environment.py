"""Which AWS_* variables reach the bucket's requests, as a store on loopback sees them."""

import json
import os
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from obstore.store import S3Store

from blockport.service.storage.bucket import client as bucket
from blockport.service.storage.bucket.client import Bucket

THEIRS = {"AWS_ACCESS_KEY_ID": "theirs", "AWS_SECRET_ACCESS_KEY": "secret", "AWS_SESSION_TOKEN": "session"}
ROLE = {"AccessKeyId": "role", "SecretAccessKey": "secret", "Token": "session", "Expiration": "2999-01-01T00:00:00Z"}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_PUT(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.server.seen.append(SimpleNamespace(path=self.path, headers=headers))
        body = json.dumps(ROLE).encode() if self.path.endswith("/name") else b"name"
        self.send_response(200)
        self.send_header("ETag", '"1"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_PUT


@pytest.fixture
def put(monkeypatch):
    """Stores an object under some variables, in which {url} is the store's, and returns the request that did it."""
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, url = [], f"http://127.0.0.1:{server.server_port}"
        # Whatever becomes of the variables, a client that finds no keys asks this server for a role, and no other.
        monkeypatch.setattr(S3Store, "from_url", partial(S3Store.from_url, metadata_endpoint=url))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

        def send(variables, **settings):
            for name, value in variables.items():
                monkeypatch.setenv(name, value.format(url=url))
            bucket._connect.cache_clear()
            Bucket("s3://zoo", url, retries=False, **settings).put("file", b"data")
            return server.seen[-1]

        yield send
        server.shutdown()


@pytest.mark.parametrize(
    "variables",
    [
        THEIRS,
        {"AWS_TOKEN": "session"},
        {"AWS_ENDPOINT_URL_S3": "{url}/elsewhere"},
        {"AWS_VIRTUAL_HOSTED_STYLE_REQUEST": "true"},
        {"AWS_SKIP_SIGNATURE": "true"},
        {"AWS_UNSIGNED_PAYLOAD": "true"},
        {"AWS_REQUEST_PAYER": "true"},
        {"AWS_CHECKSUM_ALGORITHM": "sha256"},
        {"AWS_SERVER_SIDE_ENCRYPTION": "aws:kms", "AWS_SSE_KMS_KEY_ID": "theirs"},
        {"AWS_REGION": "us-west-2", "AWS_DEFAULT_REGION": "us-west-1", "AWS_BUCKET": "theirs"},
    ],
    ids=lambda variables: next(iter(variables)),
)
def test_variables_neither_override_nor_join_blockports_own_settings(put, variables):
    def request(variables):
        sent = put(variables, region="eu-west-1", access_key_id="ours", secret_access_key="secret")
        assert "Credential=ours/" in sent.headers["authorization"]
        assert "/eu-west-1/" in sent.headers["authorization"]
        return sent.path, sent.headers | {"authorization": None, "x-amz-date": None}

    assert request({}) == request(variables)


def test_the_region_still_comes_from_the_environment(put):
    sent = put({"AWS_REGION": "eu-north-1"}, access_key_id="ours", secret_access_key="secret")
    assert "/eu-north-1/" in sent.headers["authorization"]


@pytest.mark.parametrize(("variables", "key"), [(THEIRS, "theirs"), ({}, "role")])
def test_without_keys_of_its_own_it_uses_the_environment_or_the_role_at_its_own_endpoint(put, variables, key):
    sent = put(variables | {"AWS_ENDPOINT_URL_S3": "{url}/elsewhere", "AWS_SERVER_SIDE_ENCRYPTION": "AES256"})
    assert sent.path == "/zoo/file"
    assert f"Credential={key}/" in sent.headers["authorization"]
    assert sent.headers["x-amz-security-token"] == "session"
    assert sent.headers["x-amz-server-side-encryption"] == "AES256"


def test_hidden_variables_are_put_back(put):
    put(THEIRS, access_key_id="ours", secret_access_key="secret")
    assert "Credential=theirs/" in put({}).headers["authorization"]
