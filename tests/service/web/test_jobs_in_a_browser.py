"""Each kind of job is started from its form and followed in a real Chromium."""

import shutil

import pytest
import yaml
from playwright.sync_api import expect

from blockport import init
from support.checkpoints import EXAMPLE, EXAMPLE_LOGITS, ROOT

pytestmark = pytest.mark.slow


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def expect_status(page, status):
    expect(page.get_by_role("status")).to_have_text(status)


def newest(server, model):
    return server.http.get(f"/v1/models/{model}/revisions/main").json()


def test_selected_models_are_converted_as_a_batch_whose_jobs_show_as_they_end(server, visit, owner):
    for name in "ab":
        server.upload_folder(f"{owner}/{name}")
    server.upload_folder(f"{owner}/a-converted")
    page = visit(server, f"/?owner={owner}")
    for name in "ab":
        page.get_by_label(f"Select {owner}/{name}", exact=True).check()
    press(page, "Convert the selected")

    expect(page.get_by_label("Suffix")).to_have_value("-converted-2")
    page.get_by_role("combobox", name="Format").select_option(label="Hugging Face (llama)")
    page.locator("[name='otherwise.0']").select_option(label="Fast-LLM 0.4")
    server.arm()
    press(page, "Start the batch")
    first = server.frozen_child()
    rows = page.get_by_role("region", name="Jobs")
    expect(rows).to_contain_text("Queued")
    server.arm()
    first.resume()
    second = server.frozen_child()
    expect(rows).to_contain_text("Consistent")
    expect(rows.get_by_role("progressbar")).to_be_visible()
    second.resume()

    expect_status(page, "Succeeded")
    expect(page.get_by_role("region", name="Checkpoints").get_by_text("as Fast-LLM 0.4")).to_have_count(2)
    assert newest(server, f"{owner}/b-converted-2")["verified"]


def test_a_model_is_verified_against_its_source_and_a_recording(server, visit, owner, tmp_path):
    shutil.copy(EXAMPLE_LOGITS, shutil.copytree(EXAMPLE, tmp_path / "old") / "expected.safetensors")
    source = server.upload_folder(f"{owner}/old", tmp_path / "old")
    server.finished(server.convert(f"{owner}/old", f"{owner}/new").json()["id"])
    page = visit(server, f"/models/{owner}/new")

    page.get_by_role("link", name="Verify").first.click()
    expect(page.get_by_label("Compare with")).to_have_value(f"{owner}/old@{source['revision']}")
    press(page, "Start the check")
    expect(page.get_by_role("heading", name="Done, and consistent")).to_be_visible()
    assert newest(server, f"{owner}/new")["evidence"] == "consistent"

    page = visit(server, f"/models/{owner}/old/verify", expected_status=422)
    press(page, "Start the check")
    expect(page.get_by_role("alert")).to_contain_text("Add “Compare with”, “Recorded logits”")
    page.get_by_role("combobox", name="Recorded logits").fill("expected.safetensors")
    press(page, "Start the check")
    expect(page.get_by_role("heading", name="Done, and other code agrees")).to_be_visible()


def test_a_model_goes_to_the_hub_and_a_mistyped_import_is_offered_again(start_server, guarded, visit, owner):
    local = start_server(BLOCKPORT_HUB_ENDPOINT=guarded.url, BLOCKPORT_HUB_TOKEN=guarded.token("write", owner)[1])
    local.upload_folder("local/sent")
    page = visit(local, "/models/local/sent/export")
    page.get_by_label("Model on the Hub").fill(f"{owner}/sent")
    press(page, "Start the export")
    expect_status(page, "Succeeded")
    assert guarded.files(f"{owner}/sent") == local.files("local/sent")

    page = visit(local, "/upload")
    page.get_by_role("link", name="Import from the Hub").click()
    page.get_by_label("Model on the Hub").fill(f"{owner}/snet")
    page.get_by_label("Save as").fill("local/back")
    press(page, "Start the import")
    page.get_by_role("link", name="Change and start again").click()
    expect(page.get_by_label("Save as")).to_have_value("local/back")
    page.get_by_label("Save as").clear()
    page.get_by_label("Model on the Hub").fill(f"{guarded.url}/{owner}/sent")
    press(page, "Start the import")
    expect_status(page, "Succeeded")
    assert local.files("local/sent-2") == local.files("local/sent")


def test_the_last_step_of_a_run_on_the_server_is_converted(start_server, visit, tmp_path):
    for step in ("9", "100"):
        (shutil.copytree(EXAMPLE, tmp_path / "runs" / "a" / "checkpoint" / step) / "ok").touch()
    local = start_server(BLOCKPORT_BATCH_ROOTS=str(tmp_path / "runs"))
    page = visit(local, "/batch")
    page.get_by_text("Or a folder of the server").click()
    page.get_by_role("textbox", name="Folder").fill(str(tmp_path / "runs"))
    page.get_by_label("Only the last step").check()
    page.get_by_role("checkbox", name="Verify").uncheck()
    press(page, "Start the batch")

    expect_status(page, "Succeeded")
    models = local.http.get("/v1/models").json()["items"]
    assert [each["id"] for each in models] == ["local/a.checkpoint.100-converted"]


def test_blocks_are_dropped_and_replaced(server, visit, owner, model):
    page = visit(server, f"/models/{model}/edit", expected_status=422)
    page.get_by_label("Drop blocks").fill("7")
    page.get_by_label("To Gated delta net").fill("1")
    press(page, "Start the edit")
    expect(page.get_by_role("alert")).to_contain_text("“Drop blocks” names block 7")

    page.get_by_label("Drop blocks").fill("2")
    press(page, "Start the edit")
    expect_status(page, "Succeeded")
    assert newest(server, f"{model}-edited")["architecture"]["layout"] == ["mamba_2", "gdn"]


def test_two_revisions_show_their_files_settings_and_weights(server, visit, owner, tmp_path):
    config = yaml.safe_load((ROOT / "examples" / "tiny-shared-hybrid.yaml").read_text())
    for seed, theta in enumerate((10_000, 500_000)):
        config["blocks"]["shared"]["mixer"]["rotary"] = {"type": "default", "theta": theta}
        init(config, tmp_path / str(seed), seed=seed)
        server.upload_folder(f"{owner}/model", tmp_path / str(seed))
    page = visit(server, f"/models/{owner}/model/compare")

    page.get_by_role("link", name=f"revision {server.history(f'{owner}/model')[1][:8]}").click()
    theta = page.get_by_role("row", name="theta")
    expect(theta.get_by_role("cell")).to_contain_text(["Blocks 1, 3", "500000", "10000"])
    expect(page.get_by_role("region", name="Files that differ")).to_contain_text("config.json")

    press(page, "Compare the weights")
    expect(page.get_by_role("heading", name="The two differ in 1 setting")).to_be_visible()
    expect(theta).to_contain_text("Makes another model")
    expect(page.locator(".plot .bar")).not_to_have_count(0)
    expect(page.locator(".plot .block")).to_have_text(["In", "0", "1", "2", "3", "Out"])
    expect(page.get_by_role("region", name="Tensors that differ")).to_contain_text("embeddings")


def test_the_list_of_jobs_is_live_and_its_rows_cancel_and_retry(server, visit, owner, model):
    page = visit(server, f"/jobs?owner={owner}")
    expect(page.get_by_text("No job matches")).to_be_visible()
    job_id, _ = server.start_frozen(model, f"{owner}/new")
    row = page.get_by_role("row", name=job_id[:8])
    expect(row.get_by_role("progressbar")).to_be_visible()

    row.get_by_role("button", name="Cancel").focus()
    other = server.convert(model, f"{owner}/other", to="blockport").json()["id"]
    expect(page.get_by_role("row", name=other[:8])).to_contain_text("Queued")
    page.keyboard.press("Enter")
    expect(row).to_contain_text("Cancelled")
    assert page.url.endswith(f"/jobs?owner={owner}")

    row.get_by_role("button", name="Retry").dblclick()
    expect(row).to_contain_text("Succeeded")
    assert server.job(job_id)["attempt"] == 2


def test_a_second_conversion_gets_another_name_and_the_first_ones_needs_consent(server, visit, model):
    first = server.finished(server.convert(model, f"{model}-converted").json()["id"])["result"]["revision"]
    page = visit(server, f"/models/{model}/convert", expected_status=409)
    expect(page.get_by_label("Save as")).to_have_value(f"{model}-converted-2")

    page.get_by_label("Save as").fill(f"{model}-converted")
    page.get_by_role("checkbox", name="Verify").uncheck()
    press(page, "Start the conversion")
    page.get_by_label("Add a revision").check()
    assert server.history(f"{model}-converted") == [first]
    press(page, "Start the conversion")
    expect_status(page, "Succeeded")
    assert server.history(f"{model}-converted")[1:] == [first]
