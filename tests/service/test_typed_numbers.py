"""Sizes and lengths, as people type them into a request, a form or a setting."""

import pytest

from blockport.errors import UsageError
from blockport.service.infra.settings import Settings
from support.checkpoints import EXAMPLE


@pytest.fixture
def model(server, owner):
    server.upload_folder(f"{owner}/old", EXAMPLE)
    return f"{owner}/old"


def test_a_request_takes_bytes_but_no_comma(server, model, refusal):
    detail = refusal(server.convert(model, f"{model}-new", max_shard_size="1,5GB"), 422, "invalid-request")
    assert "max_shard_size" in detail
    assert "1.5GB" in detail
    assert server.convert(model, f"{model}-new", max_shard_size=50_000).json()["request"]["max_shard_size"] == 50_000


def test_the_form_needs_a_unit_and_plain_digits(server, model):
    def post(**fields):
        form = {"to": "fast-llm", "destination": f"{model}-new", **fields}
        return server.http.post(f"/models/{model}/convert", data=form, follow_redirects=False)

    for fields, words in [
        ({"max_shard_size": "5"}, "has no unit"),
        ({"max_shard_size": "1,5GB"}, "with a dot for decimals"),
        ({"context_length": "4.000"}, "only digits"),
    ]:
        page = post(**fields)
        assert page.status_code == 422
        assert words in page.text
    job = server.job(post(max_shard_size=" 1.5 GB").headers["location"].rpartition("/")[2])
    assert job["request"]["max_shard_size"] == 1_500_000_000


def test_a_search_takes_zero_but_no_comma(server, model, owner, refusal):
    url = f"/v1/models?owner={owner}"
    assert len(server.http.get(f"{url}&min_size=0&max_size=1.5GB").json()["items"]) == 1
    for query in ("min_size=1,5GB", "max_size=1,5GB"):
        assert "dot for decimals" in refusal(server.http.get(f"{url}&{query}"), 422, "invalid-request")
    refusal(server.http.get(f"{url}&max_size=99EB"), 422, "invalid-request")


@pytest.mark.parametrize("name", [*(name for name in Settings.model_fields if "_size" in name), "max_job_memory"])
def test_a_setting_takes_no_comma(monkeypatch, name):
    monkeypatch.setenv(variable := f"BLOCKPORT_{name.upper()}", "1.5MB")
    assert getattr(Settings.load(), name) == 1_500_000
    for wrong in ("1,5MB", "2048,5MB", "0"):
        monkeypatch.setenv(variable, wrong)
        with pytest.raises(UsageError, match=f"{variable} cannot be '{wrong}'.*dot for decimals"):
            Settings.load()
