"""Looking at models and tidying them, in a real Chromium."""

import os
import subprocess

import pytest
import yaml
from playwright.sync_api import expect

from blockport import init
from support.checkpoints import ROOT

pytestmark = pytest.mark.slow

PHONE = {"width": 390, "height": 700}
ATTENTION = {"type": "attention", "heads": 2, "head_size": 4, "window_size": 1024}
SSD = {"type": "ssd", "d_inner": 8, "head_size": 4, "state_size": 3}
DEEP = {
    "hidden_size": 8,
    "embeddings": {"vocab_size": 8},
    "blocks": {
        "either": {"mixer": {"type": "stochastic", "mixers": {"local": ATTENTION, "state": SSD}}},
        "experts": {"mlp": {"type": "moe", "intermediate_size": 4, "experts": 3}},
    },
    "block_pattern": ["either", "either", "experts"],
    "num_blocks": 48,
}


def sign_in(page, secret):
    page.get_by_label("Token").fill(secret)
    press(page, "Sign in")


def press(within, name, role="button"):
    """Click, and wait until the next page has run its scripts."""
    with getattr(within, "page", within).expect_navigation():
        within.get_by_role(role, name=name, exact=True).click()


def test_any_row_is_tagged_and_everything_can_be_deleted(server, visit, model):
    (first,) = server.history(model)
    second = server.http.put(f"/v1/models/{model}/card", content="Text").json()["revision"]
    page = visit(server, f"/models/{model}/history", expected_status=422)
    row = page.locator(f"[id='{first}']")

    row.get_by_text("Tag or delete").click()
    row.get_by_role("textbox").fill("not a tag")
    press(row, "Set the tag")
    expect(row.get_by_role("alert")).to_be_in_viewport()
    expect(row.get_by_role("textbox")).to_have_value("not a tag")
    row.get_by_role("textbox").fill("v1")
    press(row, "Set the tag")
    press(row, "v1", "link")
    expect(page.get_by_text("This is an earlier revision")).to_be_visible()

    press(page, "History", "link")
    row.get_by_text("Tag or delete").click()
    press(row, "Remove v1")
    assert server.http.get(f"/v1/models/{model}").json()["tags"] == {"main": second}

    for revision, left in ((second, [first]), (first, [])):
        row = page.locator(f"[id='{revision}']")
        row.get_by_text("Tag or delete").click()
        row.get_by_role("checkbox").check()
        press(row, "Delete the revision")
        assert server.history(model) == left

    page.get_by_label("to confirm").fill("yes")
    press(page, "Delete the model")
    expect(page.get_by_role("alert")).to_contain_text("Nothing was deleted")
    expect(page.get_by_label("to confirm")).to_have_value("yes")
    page.get_by_label("to confirm").fill(model)
    press(page, "Delete the model")
    expect(page.get_by_role("status")).to_have_text(f"{model} has been deleted.")
    assert server.http.get(f"/v1/models/{model}").status_code == 404


def test_a_deep_stack_is_read_on_a_phone_and_found_by_its_inner_mixers(server, visit, owner, model, tmp_path):
    (tmp_path / "deep.yaml").write_text(yaml.safe_dump(DEEP))
    init(tmp_path / "deep.yaml", tmp_path / "deep")
    server.upload_folder(f"{owner}/deep", tmp_path / "deep")
    page = visit(server, f"/?owner={owner}")
    page.set_viewport_size(PHONE)
    expect(page.get_by_text(f"2 models of {owner}")).to_be_visible()

    page.get_by_text("With all of these mixers").click()
    for name in ("Attention", "Mamba-2 (SSD)"):
        page.get_by_label(name, exact=True).check()
    press(page, "Search")
    expect(page.get_by_text(f"1 model of {owner}")).to_be_visible()
    expect(page.locator(".models time")).to_have_count(1)
    press(page, f"{owner}/deep", "link")

    stack = page.get_by_role("list", name="Blocks, from").inner_text().split()
    assert stack[:5] == ["Embeddings", "0\N{EN DASH}1", "either", "2", "experts"]
    assert stack[-4:] == ["47", "experts", "Output", "head"]
    assert page.locator(".slab").evaluate_all("all => all.every(each => each.scrollHeight <= each.clientHeight)")
    settings = " ".join(page.get_by_role("list", name="settings of each block").inner_text().split())
    for text in ("local: Attention Heads 2", "Window 1,024", "State size 3", "Experts 3"):
        assert text in settings

    press(page, "Config", "link")
    with page.expect_download() as download:
        page.locator("figure").get_by_role("link", name="Download").click()
    download.value.save_as(tmp_path / "shown.yaml")
    init(tmp_path / "shown.yaml", tmp_path / "again")
    assert (tmp_path / "again" / "config.json").read_text() == (tmp_path / "deep" / "config.json").read_text()
    assert page.locator("html").evaluate("root => root.scrollWidth") <= PHONE["width"]


def test_a_card_outlives_the_sign_in_that_ended_and_reads_as_written(guarded, visit, owner):
    model, (token, secret) = guarded.upload_folder(f"{owner}/old")["model"], guarded.token("write", owner)
    card = "---\nlicense: mit\n---\n[Jump](#the-end) from <s> to <eos>\n\n" + "Text\n\n" * 60 + "# The end"
    page = visit(guarded, f"/models/{model}", expected_status=401)
    sign_in(page, secret)
    page.get_by_text("Write a card").click()
    page.get_by_label("Markdown").fill(card)

    guarded.revoke(token)
    press(page, "Save as a new revision")
    expect(page.get_by_text("Your form was not sent")).to_be_visible()
    sign_in(page, guarded.token("write", owner)[1])
    expect(page.get_by_label("Markdown")).to_have_value(card)
    expect(page.get_by_role("alert")).to_be_in_viewport()
    press(page, "Save as a new revision")

    expect(page.locator(".card p").first).to_have_text("Jump from <s> to <eos>")
    expect(page.locator(".figures")).to_contain_text("Licencemit")
    expect(page.get_by_role("alert")).to_have_count(0)
    page.get_by_role("link", name="Jump").click()
    expect(page.get_by_role("heading", name="The end")).to_be_in_viewport()


def test_a_reader_is_offered_no_change_and_copies_a_snippet_that_keeps_their_token(guarded, visit, owner):
    model = guarded.upload_folder(f"{owner}/old")["model"]
    page = visit(guarded, "/sign-in")
    sign_in(page, guarded.token("read", owner)[1])
    for path in ("/", "/storage", f"/models/{model}/history", f"/models/{model}"):
        page.goto(guarded.url + path)
        expect(page.locator("main form[method=post]")).to_have_count(0)
        for name in ("Upload", "Import", "Convert", "Verify", "Edit blocks", "Export", "Activity"):
            expect(page.get_by_role("link", name=name)).to_have_count(0)

    page.get_by_role("button", name="Copy").first.click()
    script = page.evaluate("navigator.clipboard.readText()") + "; printenv HF_TOKEN"
    for variables, kept in (({}, "good"), ({"BLOCKPORT_TOKEN": "ours"}, "ours")):
        environment = {"PATH": os.environ["PATH"], "HF_TOKEN": "good"} | variables
        assert subprocess.check_output(["sh", "-c", script], env=environment, text=True).strip() == kept


def test_the_team_sees_its_storage_and_who_did_what(guarded, visit, owner):
    revision = guarded.upload_folder(f"{owner}/old")
    guarded.upload_folder(f"{owner}/gone")
    guarded.http.delete(f"/v1/models/{owner}/gone")
    page = visit(guarded, "/storage", expected_status=401)
    sign_in(page, guarded.token("admin", owner)[1])

    expect(page.get_by_role("list", name="Owners").get_by_role("listitem")).to_have_count(1)
    expect(page.get_by_role("list", name="Owners")).to_contain_text(f"{revision['size'] / 1000:.1f} kB")
    press(page, "Who did what", "link")
    page.get_by_label("What").select_option("Revision published")
    press(page, "Filter")

    gone, kept = page.get_by_role("list", name="Changes").get_by_role("listitem").all()
    expect(gone).to_contain_text("(deleted)")
    expect(gone.get_by_role("link")).to_have_count(0)
    expect(kept).to_contain_text(f"by {revision['created_by']}")
    expect(kept.get_by_role("link")).to_contain_text(f"{owner}/old")


def test_a_config_is_migrated_on_a_phone(server, visit):
    text = (ROOT / "examples" / "legacy-training.yaml").read_text()
    page = visit(server, "/migrate", expected_status=422)
    page.set_viewport_size(PHONE)

    page.get_by_label("Config, in").fill(text.replace("bf16", "bf17"))
    press(page, "Migrate")
    line = text.splitlines().index("    training_dtype: bf16") + 1
    expect(page.get_by_role("alert")).to_contain_text(f"Line {line}, training_dtype: bf17")
    page.get_by_label("Config, in").fill(text)
    press(page, "Migrate")

    expect(page.get_by_role("heading", name="to Fast-LLM 0.4")).to_be_in_viewport()
    expect(page.get_by_text("Pass “GPUs” with that number")).to_be_in_viewport(ratio=1)
    expect(page.get_by_role("button", name="Copy")).to_be_in_viewport()
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert download.value.path().read_text() == page.locator(".result pre").text_content()

    press(page, "Jobs", "link")
    page.go_back()
    expect(page.get_by_role("heading", name="to Fast-LLM 0.4")).to_be_visible()
    page.go_back()
    expect(page.get_by_role("alert")).to_contain_text("bf17")
