"""Uploads in a real Chromium: their names, a run's steps, stopping and resuming, and all of it behind a proxy."""

import hashlib
import random
import shutil
import tarfile

import pytest
from playwright.sync_api import expect

from support.checkpoints import EXAMPLE
from support.service.processes import Server
from support.service.tls_proxy import TlsProxy

pytestmark = pytest.mark.slow


@pytest.fixture
def large(tmp_path, owner):
    """A checkpoint with a file of nineteen parts, and with files that end around each edge of a hash's block."""
    folder = shutil.copytree(EXAMPLE, tmp_path / "large")
    for size in (0, 55, 56, 63, 64, 65, 9_000_001):
        (folder / f"{size}.txt").write_bytes(random.Random(owner).randbytes(size))
    return folder


def hashes(folder):
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.iterdir()}


def choose(page, folder):
    page.get_by_label("Choose a folder").set_input_files(folder)
    expect(page.get_by_role("status")).to_contain_text("files")


def upload(page):
    page.get_by_role("button", name="Upload").click()


def test_a_free_name_is_suggested_and_a_taken_one_needs_consent(server, visit, owner, tmp_path):
    folder, taken = shutil.copytree(EXAMPLE, tmp_path / owner), f"local/{owner}"
    (folder / "notes.txt").write_text("Another checkpoint")
    server.upload_folder(taken)
    page = visit(server, "/upload")

    choose(page, folder)
    expect(page.get_by_label("Model name")).to_have_value(f"{taken}-2")
    page.get_by_label("Model name").fill(taken.upper())
    upload(page)
    expect(page.get_by_role("alert")).to_contain_text("exists already")
    assert len(server.history(taken)) == 1

    page.get_by_label("Add a revision").check()
    upload(page)
    expect(page.get_by_role("heading", level=1)).to_have_text(taken)
    assert server.files(taken) == hashes(folder)


def test_a_runs_folder_offers_its_steps_and_the_last_finished_one_first(server, visit, owner, tmp_path):
    run = tmp_path / owner
    for step, marker in (("9", "ok"), ("100", "ok"), ("200", "half")):
        (shutil.copytree(EXAMPLE, run / "checkpoint" / step) / marker).write_text(step)
    (run / "config.yaml").write_text("training: {}")
    page = visit(server, "/upload")

    choose(page, run)
    expect(page.locator("#step option")).to_contain_text(["checkpoint/100", "checkpoint/9", "unfinished", "with all"])
    expect(page.get_by_label("Model name")).to_have_value(f"local/{owner}-100")
    page.locator("#step").select_option(index=1)
    upload(page)

    expect(page.get_by_role("heading", level=1)).to_have_text(f"local/{owner}-9")
    assert server.files(f"local/{owner}-9") == hashes(run / "checkpoint" / "9")


@pytest.mark.parametrize("packed", [False, True], ids=["folder", "archive"])
def test_an_upload_goes_on_after_a_broken_connection_and_a_closed_tab(server, visit, owner, large, packed):
    archive, arrived = shutil.make_archive(large, "tar", large), []

    def begin(allowed):
        def filter_parts(route):
            number = int(route.request.url.partition("?")[0].rpartition("/")[2])
            route.fallback() if allowed(number) else route.fulfill(status=502)

        page = visit(server, f"/upload?model={owner}/model", expected_status=502)
        page.route("**/v1/uploads/parts/*", filter_parts)
        page.on("response", lambda answer: "/parts/2?" in answer.url and answer.ok and arrived.append(answer))
        page.get_by_label("Choose an archive or files").set_input_files(archive) if packed else choose(page, large)
        upload(page)
        return page

    page = begin(lambda number: number < 12)
    expect(page.get_by_text("Waiting for the connection")).to_be_visible()
    page.close()
    breaks = iter([False])
    page = begin(lambda number: number != 15 or next(breaks, True))

    expect(page.get_by_role("heading", level=1)).to_have_text(f"{owner}/model")
    assert server.files(f"{owner}/model") == hashes(large)
    assert len(arrived) == 1
    assert hashlib.sha256(large.with_suffix(".tar").read_bytes()).hexdigest() not in server.blobs


def test_stop_publishes_nothing_and_is_not_offered_once_it_could_not(server, visit, owner, large):
    page, held = visit(server, f"/upload?model={owner}/model"), []
    page.route("**/v1/uploads/complete*", lambda route: held.append(route))
    choose(page, large)
    upload(page)

    expect(page.get_by_text("Checking the files")).to_be_visible()
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("alert")).to_contain_text("nothing was published")
    assert not server.history(f"{owner}/model")

    page.unroute("**/v1/uploads/complete*")
    page.route("**/commits*", lambda route: held.append(route))
    with page.expect_request("**/commits*"):
        upload(page)
    expect(page.get_by_text("can no longer be stopped")).to_be_visible()
    expect(page.get_by_role("button", name="Stop")).to_be_hidden()
    held[-1].continue_()
    expect(page.get_by_role("heading", level=1)).to_have_text(f"{owner}/model")


def test_the_whole_job_is_done_behind_an_https_proxy(setup, closing, visit, large, tmp_path):
    proxy = closing(TlsProxy(tmp_path))
    server = closing(Server(tmp_path, setup, BLOCKPORT_PUBLIC_URL=proxy.url, BLOCKPORT_PART_SIZE="2MB"))
    _, secret = server.token("admin", "team")
    proxy.upstream_port = server.start().http.base_url.port

    page = visit(proxy, "/upload", expected_status=401)
    page.get_by_label("Token").fill(secret)
    page.keyboard.press("Enter")
    expect(page.get_by_label("Model name")).to_be_visible()
    page.wait_for_load_state()
    assert [cookie["secure"] for cookie in page.context.cookies()] == [True]
    choose(page, large)
    upload(page)
    expect(page.get_by_text(f"HF_ENDPOINT={proxy.url}")).to_be_visible()

    server.arm()
    page.get_by_role("link", name="Convert", exact=True).click()
    page.get_by_role("checkbox", name="Verify").uncheck()
    page.get_by_role("button", name="Start the conversion").click()
    expect(page.get_by_role("progressbar")).to_be_visible()
    jobs, frozen = visit(proxy, "/jobs"), server.frozen_child()
    expect(jobs.get_by_role("region", name="Jobs")).to_contain_text("Running")
    frozen.resume()
    expect(jobs.get_by_role("region", name="Jobs")).to_contain_text("Succeeded")

    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    with tarfile.open(download.value.path()) as archive:
        assert "config.json" in archive.getnames()
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
