"""`POST /v1/configs/migrate` gives the same result as the Python function, for every shape of request."""

import json
from urllib.parse import urlencode

import pytest
import yaml

import blockport
from support.checkpoints import EXAMPLE

URL = "/v1/configs/migrate"
TEXT = (EXAMPLE / "metadata.yaml").read_text()
DATA = yaml.safe_load(TEXT)


@pytest.mark.parametrize(
    "request_",
    [
        {"json": {"config": TEXT, "to": "fast-llm"}},
        {"json": {"config": "\ufeff" + TEXT.replace("\n", "\r\n"), "to": "fast-llm"}},
        {"json": {"config": DATA, "to": "fast-llm"}},
        {"json": DATA, "params": {"to": "fast-llm"}},
        {"content": TEXT.encode("utf-16"), "params": {"to": "fast-llm"}},
    ],
    ids=["text", "windows text", "object", "bare object", "file"],
)
def test_every_shape_of_request_gives_what_python_does(server, request_):
    expected = blockport.migrate_config(EXAMPLE / "metadata.yaml", to="fast-llm")
    report = server.http.post(URL, **request_).json()

    assert report["config"] == yaml.safe_load(report["text"]) == expected.config
    assert len(report["changes"]) == len(expected.changes) > 0


@pytest.mark.parametrize(
    ("query", "body", "code", "words"),
    [
        ("", TEXT, "invalid-request", "?to=FORMAT"),
        ("", json.dumps(DATA), "invalid-request", "?to=FORMAT"),
        ("", '{"config": 1, "to": "fast-llm"}', "invalid-request", "config:"),
        ("", '{"config": "a: 1", "to": "fast-llm", "\\ud800": 1}', "invalid-request", ":"),
        ("?to=hf", TEXT, "invalid-request", "fast-llm-0.3"),
        ("?to=fast-llm", "", "invalid-config", "found nothing"),
        ("?to=fast-llm", "a: 1\na: 2", "invalid-config", "line 2"),
        ("?to=fast-llm", "[" * 5000, "invalid-config", "the config"),
    ],
    ids=range(8),
)
def test_refusals(server, refusal, query, body, code, words):
    assert words in refusal(server.http.post(URL + query, content=body), 422, code)


def test_a_byte_that_is_not_unicode_is_refused_with_its_line(server, refusal):
    body = b"#\n# caf\xe9\n" + TEXT.encode()
    assert "0xE9 on line 2" in refusal(server.http.post(f"{URL}?to=fast-llm", content=body), 422, "invalid-config")
    page = server.http.post("/migrate", content=urlencode({"to": "fast-llm", "config": body}))
    assert page.status_code == 422
    assert "Line 2 has" in page.text


FROZEN = {
    "batch": {"batch_size": 8},
    "pretrained": {"path": str(EXAMPLE)},
    "model": {"base_model": {"transformer": {"mlp_lr_scale": 0}}},
}


def test_the_service_reads_no_path_and_says_what_is_left(server, refusal):
    request = {"config": FROZEN, "to": "fast-llm"}
    left = server.http.post(URL, json=request).json()["obsolete_keys"]
    assert "`gpus`" in left["batch.batch_size"]
    assert "`pretrained`" in left["model.base_model.transformer.mlp_lr_scale"]
    assert "mlp_lr_scale" in refusal(
        server.http.post(URL, json=request | {"strict": True}), 422, "unfinished-migration"
    )
    response = server.http.post(URL, json=request | {"pretrained": str(EXAMPLE)})
    assert "reads no folder" in refusal(response, 422, "invalid-request")
    page = server.http.post("/migrate", data={"config": json.dumps(FROZEN), "to": "fast-llm", "strict": "on"})
    assert (page.status_code, "batch_size" in page.text) == (422, True)


def test_pretrained_names_a_model_of_the_zoo(server, owner, tmp_path):
    blockport.convert(EXAMPLE, tmp_path / "new", to="fast-llm")
    server.upload_folder(f"{owner}/new", tmp_path / "new")
    options = {"to": "fast-llm", "gpus": 4, "pretrained": f"{owner}/new", "strict": True}
    expected = blockport.migrate_config(FROZEN, **options | {"pretrained": tmp_path / "new"}).config
    expected["pretrained"]["path"] = f"{owner}/new"

    assert server.http.post(URL, json={"config": FROZEN, **options}).json()["config"] == expected
    assert server.http.post(URL, json=FROZEN, params=options).json()["config"] == expected
    page = server.http.post("/migrate", data={"config": yaml.safe_dump(FROZEN), **options})
    assert (page.status_code, "16,384 tokens per step" in page.text) == (200, True)


def test_pretrained_takes_the_right_to_read_that_model(guarded, owner, refusal):
    _, secret = guarded.token("read", owner)
    request = {"config": FROZEN, "to": "fast-llm", "pretrained": "others/model"}
    response = guarded.http.post(URL, json=request, headers={"Authorization": f"Bearer {secret}"})
    assert "others" in refusal(response, 403, "forbidden")
