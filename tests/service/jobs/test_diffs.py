"""`POST /v1/diffs`."""

import json


def test_a_diff_succeeds_and_says_whether_the_revisions_differ(server, owner, example_files, refusal):
    def diff(second):
        return server.http.post("/v1/diffs", json={"first": f"{owner}/old", "second": f"{owner}/{second}"})

    server.upload(f"{owner}/old", example_files)
    edited = [
        (name, data.replace(b"theta: 300", b"theta: 900") if ".yaml" in name else data) for name, data in example_files
    ]
    server.upload(f"{owner}/edited", edited)

    same, other = (server.finished(diff(second).json()["id"]) for second in ("old", "edited"))

    assert (same["status"], same["result"]["report"]["differs"]) == ("succeeded", False)
    report = other["result"]["report"]
    assert (other["status"], report["differs"], report["tensors"]) == ("succeeded", True, [])
    assert [(each["setting"], each["second"]) for each in report["settings"]] == [("mixer.rotary.theta", 900)]
    assert report["second"]["path"] == other["request"]["second"]
    assert "scratch" not in json.dumps(other)
    assert "The two differ in 1 setting and 0 tensors." in server.http.get(f"/jobs/{other['id']}").text
    refusal(diff("none"), 404, "not-found")
