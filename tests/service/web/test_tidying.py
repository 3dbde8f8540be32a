"""Tags, deletions and what is left after them, as a browser without JavaScript sees them."""

import shutil

from support.checkpoints import EXAMPLE
from support.service.pages import HOSTILE, Page, browsing


def test_a_second_click_deletes_nothing_more_and_is_no_error(server, web, model):
    (first,) = server.history(model)
    second = server.http.put(f"/v1/models/{model}/card", content="Text").json()["revision"]
    Page(web.post(f"/models/{model}/tag", data={"tag": "v1", "revision": first}))

    for _ in range(2):
        Page(web.post(f"/models/{model}/untag", data={"tag": "v1"}))
        Page(web.post(f"/models/{model}/delete-revision", data={"revision": second, "confirmed": "on"}))
        assert server.http.get(f"/v1/models/{model}").json()["tags"] == {"main": first}
    for _ in range(2):
        assert "has been deleted" in Page(web.post(f"/models/{model}/delete", data={"confirmation": model})).text


def test_a_refused_form_comes_back_with_its_input(server, web, model):
    (revision,) = server.history(model)
    for action, form, field in (("tag", {"revision": revision}, "tag"), ("delete", {}, "confirmation")):
        page = Page(web.post(f"/models/{model}/{action}", data=form | {field: HOSTILE}), 422)
        assert page.values("input", "value", name=field) == [HOSTILE]
        assert len(page.values("p", "class", role="alert")) == 1
        assert Page(web.get(page.path)).path == f"/models/{model}"
    for form in ({"revision": revision}, {"revision": "main", "confirmed": "on"}):
        assert "Nothing was deleted" in Page(web.post(f"/models/{model}/delete-revision", data=form), 422).text

    server.http.delete(f"/v1/models/{model}")
    assert "My only copy" in Page(web.post(f"/models/{model}/card", data={"card": "My only copy"}), 404).text


def test_a_writer_may_remove_a_tag_but_no_revision(guarded, owner):
    revision = guarded.upload_folder(f"{owner}/old")["revision"]
    with browsing(guarded, guarded.token("write", owner)[1]) as web:
        offered = Page(web.get(f"/models/{owner}/old/history")).values("form", "action")
        Page(web.post(f"/models/{owner}/old/delete-revision", data={"revision": revision, "confirmed": "on"}), 403)
        assert "Only an administrator" in Page(web.get("/activity"), 403).text
    assert f"/models/{owner}/old/untag" in offered
    assert not [action for action in offered if "delete" in action]


def test_a_deleted_source_is_named_but_not_linked(server, web, owner, model):
    job = server.finished(server.convert(model, f"{owner}/new").json()["id"])
    paths = (f"/models/{owner}/new", f"/models/{owner}/new/report", f"/jobs/{job['id']}")

    def linked():
        pages = [Page(web.get(path)) for path in paths]
        assert all(model in page.text for page in pages)
        return [any(link.startswith(f"/models/{model}") for link in page.values("a", "href")) for page in pages]

    assert linked() == [True] * 3
    server.http.delete(f"/v1/models/{model}")
    assert linked() == [False] * 3


def test_a_pushed_model_tells_of_no_conversion(server, web, owner, tmp_path):
    folder = shutil.copytree(EXAMPLE, tmp_path / "model")
    (folder / "optimizer.pt").write_bytes(b"state")
    (note,) = server.upload_folder(f"{owner}/model", folder)["architecture"]["notes"]

    assert note not in Page(web.get(f"/models/{owner}/model")).text
    assert note in Page(web.get(f"/models/{owner}/model/config")).text
