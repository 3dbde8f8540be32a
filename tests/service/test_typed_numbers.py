"""Sizes and lengths, as people type them into a request or a form."""

import pytest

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
