"""A model keeps its card through every way of adding a revision, and editors do not overwrite each other."""

import html
import re
import shutil

import pytest

from support.checkpoints import EXAMPLE


@pytest.fixture
def model(server, owner):
    server.upload_folder(f"{owner}/model")
    return f"{owner}/model"


def write(server, model, text, **query):
    return server.http.put(f"/v1/models/{model}/card", content=text, params=query)


def card(server, model):
    response = server.http.get(f"/v1/models/{model}/revisions/main/files/README.md")
    return response.text if response.is_success else None


def convert(server, source, destination, **options):
    result = server.finished(server.convert(source, destination, **options).json()["id"])["result"]
    assert server.history(destination)[0] == result["revision"]


def test_an_upload_without_a_card_keeps_the_models(server, model, example_files):
    newest = write(server, model, "From the site").json()

    assert server.upload_folder(model) == newest
    server.upload(model, [*example_files, ("note", b"1")])
    assert (card(server, model), "note" in server.files(model)) == ("From the site", True)
    server.commit(model, example_files)
    assert (card(server, model), "note" in server.files(model)) == ("From the site", False)
    server.upload(model, [*example_files, ("README.md", b"From the folder")])
    assert card(server, model) == "From the folder"


@pytest.mark.slow
@pytest.mark.parametrize("sources_card", [None, "Of the source"])
def test_a_conversion_keeps_the_destinations_card_and_gives_it_to_no_other(server, owner, model, sources_card):
    if sources_card:
        write(server, model, sources_card)
    new, other = f"{owner}/new", f"{owner}/other"
    for name in (new, other):
        server.upload_folder(name)
        write(server, name, f"Of {name}")

    for name in (new, f"{owner}/fresh", other):
        convert(server, model, name)

    assert [card(server, name) for name in (new, f"{owner}/fresh", other)] == [f"Of {new}", sources_card, f"Of {other}"]
    assert "README.md" in server.http.get(f"/v1/models/{new}/revisions/main").json()["architecture"]["side_files"]


def test_a_card_that_came_with_a_conversion_follows_its_source(server, owner, model):
    for text in ("First", "Second"):
        write(server, model, text)
        convert(server, model, f"{owner}/new")
        assert card(server, f"{owner}/new") == text


def test_the_second_of_two_editors_is_told(server, model, example_files, refusal):
    (start,) = server.history(model)
    server.upload(model, [*example_files, ("note", b"New weights are no conflict")])
    first = write(server, model, "First", parent=start).json()["revision"]

    assert first in refusal(write(server, model, "Second", parent=start), 409, "conflict")
    files = [("files", file) for file in [*example_files, ("README.md", b"Second")]]
    refusal(server.http.post(f"/v1/models/{model}/revisions?parent={start}", files=files), 409, "conflict")
    refusal(write(server, model, "Second", parent="0" * 40), 409, "conflict")
    assert write(server, model, "First", parent=start).json()["revision"] == first
    assert write(server, model, "Both", parent=first).is_success
    assert write(server, model, "With no precondition").is_success
    assert card(server, model) == "With no precondition"


def test_the_page_gives_the_second_editor_both_texts(server, model):
    def save(page, text):
        hidden = dict(re.findall(r'name="(parent)" value="(\w+)"', page.text))
        return server.http.post(f"/models/{model}/card", data=hidden | {"card": text})

    page = server.http.get(f"/models/{model}")
    assert save(page, "First </textarea>").status_code == 303

    conflict = save(page, "Second <b>")

    assert (conflict.status_code, card(server, model)) == (409, "First </textarea>")
    texts = re.findall(r"<textarea.*?>\n(.*?)</textarea>", conflict.text, re.DOTALL)
    assert list(map(html.unescape, texts)) == ["First </textarea>", "Second <b>"]
    assert (save(conflict, "Both").status_code, card(server, model)) == (303, "Both")


def test_a_push_from_an_older_revision_leaves_a_newer_card(server, model, tmp_path):
    folder = shutil.copytree(EXAMPLE, tmp_path / "folder")
    pulled = write(server, model, "As pulled").json()["revision"]
    write(server, model, "From the site")

    def push(text):
        (folder / "README.md").write_text(text)
        return server.command("push", folder, model, "--server", server.url, "--parent", pulled)

    assert "keeps the card" in push("As pulled").stderr
    assert "Someone else" in push("Edited in the folder").stderr
    assert card(server, model) == "From the site"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_editor_has_the_text_of_a_card_in_any_unicode_encoding(server, model, encoding):
    write(server, model, "Café".encode(encoding))
    assert "\nCafé</textarea>" in server.http.get(f"/models/{model}").text


def test_a_card_that_cannot_be_decoded_is_shown_but_not_offered_for_editing(server, model):
    write(server, model, "A café".encode("latin-1"))
    page = server.http.get(f"/models/{model}").text
    assert "A caf" in page
    assert "save the file as UTF-8" in page
    assert 'name="card"' not in page


@pytest.mark.parametrize("body", [b"card=caf%E9", b"card=caf\xe9"])
def test_a_form_that_is_not_utf8_saves_nothing(server, model, body):
    response = server.http.post(f"/models/{model}/card", content=body)
    assert (response.status_code, card(server, model)) == (422, None)
    assert "Send it as UTF-8" in response.text
