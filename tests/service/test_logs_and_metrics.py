"""The logs follow a request into its job, and the metrics count what jobs have done."""

import json
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families


def metrics(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {
        (sample.name.removeprefix("blockport_"), *(sample.labels[name] for name in sorted(sample.labels))): sample.value
        for family in families
        for sample in family.samples
    }


def test_a_request_can_be_followed_into_its_job(server, owner):
    server.upload_folder(f"{owner}/old")
    body = {"source": f"{owner}/old", "destination": f"{owner}/new", "to": "fast-llm", "verify": False}
    response = server.http.post("/v1/conversions", json=body, headers={"X-Request-ID": owner})
    job = server.finished(response.json()["id"])
    server.wait_for(lambda: [each for each in server.events if each.get("request_id") == owner][3:])

    assert response.headers["x-request-id"] == owner
    events = {each["message"]: each for each in server.events if each.get("request_id") == owner}
    assert events["POST /v1/conversions 202"]["status"] == 202
    assert (events["The job succeeded"]["job_id"], events["The job succeeded"]["process"]) == (job["id"], job["worker"])
    unfit = server.http.get("/nothing%0Ahere", headers={"X-Request-ID": 'a "b"'})
    assert re.fullmatch("[0-9a-f]{16}", unfit.headers["x-request-id"])
    assert all(map(json.loads, server.log.splitlines()))


@pytest.mark.slow
def test_metrics_cover_the_queue_and_what_jobs_have_done_and_outlive_a_restart(start_server):
    server = start_server(BLOCKPORT_CONCURRENT_JOBS="1")
    server.upload_folder("team/old")
    first, child = server.start_frozen("team/old", "team/first", verify=True)
    second = server.convert("team/old", "team/second", to="blockport").json()["id"]
    busy = metrics(server)
    server.http.post(f"/v1/jobs/{second}/cancel")
    child.resume()
    report = server.finished(first)["result"]["report"]
    server.kill()

    idle = metrics(server.start())

    assert [busy["queue_depth", "cpu", status] for status in ("queued", "running")] == [1, 1]
    assert (busy["processes", "cpu"], busy["processes", "gpu"]) == (1, 0)
    assert busy["http_bytes_total", "received"] > 100_000
    assert busy["http_request_seconds_count", "POST", "/v1/conversions", "202"] == 2
    assert idle["queue_depth", "cpu", "queued"] == 0
    assert [idle["jobs_ended_total", "conversion", status] for status in ("succeeded", "cancelled")] == [1, 1]
    assert idle["job_seconds_bucket", "conversion", "+Inf"] == idle["job_seconds_count", "conversion"] == 1
    assert idle["job_seconds_sum", "conversion"] >= report["seconds"]
    assert idle["converted_bytes_total", "fast-llm"] == sum(report["files"].values())
    assert idle[("stored_bytes",)] == busy[("stored_bytes",)] + sum(report["files"].values())
    assert idle["parity_checks_total", "logits", "passed"] == idle["parity_checks_total", "independent", "skipped"] == 1
