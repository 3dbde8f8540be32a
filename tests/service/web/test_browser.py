"""The pages in a real Chromium."""

import shutil
import tarfile

import pytest
from playwright.sync_api import expect

import blockport
from support.checkpoints import EXAMPLE, EXAMPLE_LOGITS


def drop(page, path):
    """As the operating system does it, so that the page has to walk a folder itself."""
    box = page.locator("#drop").bounding_box()
    event = {"x": box["x"] + 9, "y": box["y"] + 9, "data": {"items": [], "files": [str(path)], "dragOperationsMask": 1}}
    session = page.context.new_cdp_session(page)
    for kind in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": kind, **event})


@pytest.mark.slow
def test_from_signing_in_and_uploading_to_the_report_and_the_download(guarded, visit, owner, tmp_path):
    page = visit(guarded, "/upload", expected_status=401)
    page.get_by_label("Token").fill(guarded.token("write", owner)[1])
    page.keyboard.press("Enter")
    page.wait_for_url("**/upload")
    expect(page.get_by_label("Model name")).to_be_visible()
    page.wait_for_load_state()

    drop(page, EXAMPLE)
    expect(page.get_by_role("status")).to_contain_text("legacy-hybrid: 2 files")
    page.get_by_role("button", name="Upload").click()
    expect(page.get_by_role("heading", level=1)).to_have_text(f"{owner}/legacy-hybrid")
    expect(page.locator(".slab .name")).to_have_text(["mamba_2", "attention", "mamba_2"])

    page.get_by_role("link", name="Convert").click()
    page.get_by_label("What Fast-LLM 0.4 loads").check()
    page.get_by_role("button", name="Start the conversion").click()
    page.get_by_role("link", name="Read the report").click()
    expect(page.get_by_role("heading", name="Consistent: the same model, as blockport reads them")).to_be_visible()
    expect(page.locator(".plot .passed .point")).to_have_count(3)
    expect(page.get_by_role("region", name="Config changes")).to_contain_text("hybrid_block_layout")
    expect(page.get_by_role("region", name="Tensor moves")).to_contain_text("decoder.0.mixer.convolution.weight")

    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    with tarfile.open(download.value.path()) as archive:
        archive.extractall(tmp_path, filter="data")
    report = blockport.verify(tmp_path, reference=EXAMPLE_LOGITS)
    assert (report.source.era, report.checks["independent"].status) == ("0.4", "passed")

    page.set_viewport_size({"width": 360, "height": 700})
    model = f"/models/{owner}/legacy-hybrid-converted"
    for path in ("/", "/upload", "/jobs", "/migrate", f"{model}/report", f"{model}/convert", model):
        page.goto(guarded.url + path)
        assert page.locator("html").evaluate("root => root.scrollWidth") <= 360, path
    page.get_by_role("button", name="Copy").first.click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()").startswith(f"export HF_ENDPOINT={guarded.url} ")


@pytest.mark.slow
def test_a_refused_upload_says_why_and_an_archive_then_works(server, visit, owner, tmp_path):
    page = visit(server, f"/upload?model={owner}/model", expected_status=422)

    page.get_by_label("Choose an archive or files").set_input_files(EXAMPLE / "metadata.yaml")
    page.get_by_role("button", name="Upload").click()
    expect(page.get_by_role("alert")).to_contain_text("safetensors")

    drop(page, shutil.make_archive(tmp_path / "checkpoint", "zip", EXAMPLE))
    expect(page.get_by_role("status")).to_contain_text("checkpoint.zip: 1 file")
    page.get_by_role("button", name="Upload").click()
    expect(page.get_by_role("heading", level=1)).to_have_text(f"{owner}/model")


def test_a_job_is_followed_live_and_can_be_cancelled_and_retried(server, visit, owner):
    server.upload_folder(f"{owner}/old")
    job_id, _ = server.start_frozen(f"{owner}/old", f"{owner}/new")
    page = visit(server, f"/jobs/{job_id}")
    expect(page.get_by_role("progressbar")).to_be_visible()

    page.get_by_role("button", name="Cancel").click()
    expect(page.get_by_role("status")).to_have_text("Cancelled")
    page.get_by_role("button", name="Retry").click()

    expect(page.get_by_role("status")).to_have_text("Succeeded")
    assert server.job(job_id)["attempt"] == 2


@pytest.mark.slow
def test_the_api_docs_need_no_other_host(server, visit):
    page = visit(server, "/docs")
    page.get_by_text("/healthz").click()
    page.get_by_role("button", name="Try it out").click()
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".live-responses-table")).to_contain_text('"ok"')
