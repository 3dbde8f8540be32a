"""The forms that start jobs, over plain HTTP."""

import html
import re

import pytest

from blockport import convert
from blockport.converters.operations.diff.report import BlockDifference
from blockport.service.web.plot import Plot, plot_differences
from support.checkpoints import EXAMPLE, fixture
from support.service.pages import HOSTILE, Page, browsing


def posted(response):
    """The fields that a browser would send from the page's form, if nobody touched it."""
    fields, select = {}, None
    for tag, attributes in Page(response, response.status_code).elements:
        name = attributes.get("name")
        if tag == "select":
            select = name
        elif tag == "option" and select and (select not in fields or "selected" in attributes):
            fields[select] = attributes["value"]
        elif tag == "input" and (attributes.get("type") not in ("checkbox", "radio") or "checked" in attributes):
            fields[name] = attributes.get("value", "on")
    areas = re.findall(r'<textarea name="([^"]+)"[^>]*>\n(.*?)</textarea>', response.text, re.DOTALL)
    return fields | {name: html.unescape(text) for name, text in areas}


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("conversions", {"to": "fast-llm-0.3", "max_shard_size": 1_500_000, "dtype": "bfloat16", "full_run": True}),
        ("edits", {"drop_blocks": "0", "replace": "1=gdn", "seed": 3, "derive": False, "vocab_size": 99}),
        ("batches", {"to": ["hf:llama", "hf"], "suffix": "-2", "exclude": ["x*"], "code_dates": {"*": "2025-08-01"}}),
        ("parity-checks", {"kernels": True}),
    ],
)
def test_a_jobs_form_is_offered_again_and_asks_for_the_same(server, web, owner, model, route, body):
    names = {"batches": {"models": [model], "destination": owner}, "parity-checks": {"source": model}}
    body = body | names.get(route, {"source": model, "destination": f"{owner}/new"}) | {"device": "cuda:1"}
    first = server.http.post(f"/v1/{route}", json=body).json()  # It waits, since there is no GPU.
    (link,) = (each for each in Page(web.post(f"/jobs/{first['id']}/cancel")).values("a", "href") if "again=" in each)

    second = Page(web.post(link, data=posted(web.get(link)))).path.rpartition("/")[2]

    assert server.http.post(f"/v1/jobs/{second}/cancel").json()["request"] == first["request"]


def test_a_name_that_a_waiting_job_will_take_is_neither_suggested_nor_used_unasked(server, web, model):
    url = f"/models/{model}/convert"
    form = posted(web.get(url)) | {"device": "cuda"}
    job = Page(web.post(url, data=form)).path
    assert Page(web.post(url, data=form)).path == job
    assert posted(web.get(url))["destination"] == f"{model}-converted-2"

    form |= {"to": "fast-llm"}
    (consent,) = Page(web.post(url, data=form), 409).values("input", "value", name="consent")
    Page(web.post(url, data=form | {"consent": consent, "destination": model}), 409)
    other = Page(web.post(url, data=form | {"consent": consent})).path
    batch = {"models": f"{model.partition('/')[0]}/*", "to": "hf", "destination": model.partition("/")[0]}
    assert f"{model}-converted exists" in Page(web.post("/batch", data=batch | {"suffix": "-converted"}), 409).text

    for each in (job, other):
        assert "Cancelled" in Page(web.post(f"{each}/cancel")).text
    assert Page(web.post(f"{job}/retry")).path == Page(web.post(f"{job}/retry")).path == job
    assert server.http.post(f"/v1{job}/cancel").json()["attempt"] == 2


@pytest.mark.parametrize("route", ["conversions", "batches"])
def test_a_retry_asks_before_it_adds_to_a_model_that_took_the_name(server, web, owner, model, route):
    names = {"source": model, "destination": f"{model}-2"}
    if route == "batches":
        names = {"models": [model], "destination": owner, "suffix": "-2"}
    job = "/jobs/" + server.http.post(f"/v1/{route}", json=names | {"to": "hf", "device": "cuda"}).json()["id"]
    web.post(f"{job}/cancel")
    server.upload_folder(f"{model}-2")

    question = Page(web.post(f"{job}/retry", data={"list": "jobs"}), 409)

    assert f"would add a revision to {model}-2" in question.text
    assert server.http.get(f"/v1{job}").json()["status"] == "cancelled"
    (consent,) = question.values("input", "value", name="consent")
    Page(web.post(f"{job}/retry", data={"consent": consent}))
    assert server.http.post(f"/v1{job}/cancel").json()["attempt"] == 2


@pytest.mark.slow
def test_a_batch_is_retried_without_a_question_about_its_own_outputs(server, web, owner, model):
    server.upload_folder(f"{owner}/unfit", fixture("current/hf-apriel2-stochastic").checkpoint)
    form = {"models": f"{owner}/*", "to": "fast-llm-0.3", "destination": owner, "suffix": "-2"}
    job_id = Page(web.post("/batch", data=form)).path.rpartition("/")[2]
    assert server.finished(job_id)["status"] == "failed"
    assert len(server.history(f"{model}-2")) == 1

    Page(web.post(f"/jobs/{job_id}/retry"))

    assert server.finished(job_id)["attempt"] == 2


@pytest.mark.slow
def test_a_padded_vocabulary_is_explained_in_place_of_an_empty_plot(server, web, model):
    def finish(tab, form):
        path = Page(web.post(f"/models/{model}/{tab}", data=form)).path
        server.finished(path.rpartition("/")[2])
        return Page(web.get(path))

    finish("edit", {"vocab_size": "128", "to": "blockport", "destination": f"{model}-2"})
    page = finish("compare", {"other": f"{model}-2"})

    assert "nothing to plot" in page.text
    assert "Another shape" in page.text
    assert not page.values("svg", "role")


def test_a_deleted_source_is_not_offered_for_comparison(server, web, model):
    path = Page(web.post(f"/models/{model}/convert", data={"to": "fast-llm", "destination": f"{model}-2"})).path
    source = server.finished(path.rpartition("/")[2])["request"]["source"]
    assert "its source" in Page(web.get(f"/models/{model}-2/compare")).text
    assert posted(web.get(f"/models/{model}-2/verify"))["other"] == source

    server.http.delete(f"/v1/models/{model}")

    assert "its source" not in Page(web.get(f"/models/{model}-2/compare")).text
    assert posted(web.get(f"/models/{model}-2/verify"))["other"] == ""


def test_a_mistake_is_named_by_its_label_and_stays_text(web, owner, model):
    output = {"to": "fast-llm", "destination": f"{owner}/new"}
    batch = {"models": model, "to": "hf", "destination": owner, "suffix": "-2"}
    for url, form, status, message in (
        (f"/models/{model}/convert", output | {"max_shard_size": "1,5GB"}, 422, "“Largest weight file” is not valid"),
        (f"/models/{model}/edit", output | {"replace.gdn": HOSTILE}, 422, "“Replace mixers” is not valid"),
        (f"/models/{model}/edit", posted(web.get(f"/models/{model}/edit")), 422, "No edit was asked for"),
        (f"/models/{model}/edit", output | {"config": f"a: [{HOSTILE}"}, 422, "expected YAML"),
        (f"/models/{model}/verify", {"reference": HOSTILE}, 404, "has no file"),
        ("/batch", batch | {"code_dates": HOSTILE}, 422, "“Code dates by pattern” is not valid"),
        ("/batch", {}, 422, "No model is named"),
        ("/import", {"source": "any/model"}, 422, "talks to no Hub"),
    ):
        answer = web.post(url, data=form)
        assert message in Page(answer, status).text
        assert url == "/import" or form.items() <= posted(answer).items()
    assert "no model" in Page(web.get(f"/models/{model}/compare", params={"other": f"{owner}/none"}), 404).text


def test_a_changed_config_is_built_and_the_jobs_warnings_are_shown(server, web, model):
    form = posted(web.get(f"/models/{model}/edit"))
    form["config"] = re.sub(r"intermediate_size: \d+", "intermediate_size: 24", form["config"])
    del form["check"]
    path = Page(web.post(f"/models/{model}/edit", data=form)).path
    warnings = server.finished(path.rpartition("/")[2])["result"]["report"]["warnings"]

    assert Page(web.get(path)).text.count("Warning.") == len(warnings) > 0
    assert "mlp.intermediate_size" in Page(web.get(f"/models/{model}/compare?other={model}-edited")).text
    assert "already succeeded" in Page(web.post(f"{path}/cancel"), 409).text


def test_one_mixer_of_a_supernet_is_kept(server, web, owner):
    model = server.upload_folder(f"{owner}/supernet", fixture("current/hf-apriel2-stochastic").checkpoint)["model"]
    form = posted(web.get(f"/models/{model}/edit")) | {"device": "cuda"}
    *_, choice = (name for name in form if name.startswith("select."))

    path = Page(web.post(f"/models/{model}/edit", data=form | {choice: "0"})).path

    assert server.http.post(f"/v1{path}/cancel").json()["request"]["select"] == {"0": choice.removeprefix("select.")}
    server.http.delete(f"/v1/models/{model}")
    assert not [link for link in Page(web.get(path)).values("a", "href") if model in link]


def test_a_reader_compares_what_it_may_read_and_is_offered_no_job(guarded, owner, tmp_path):
    convert(EXAMPLE, tmp_path / "new", to="fast-llm")
    model = guarded.upload_folder(f"{owner}/old")["model"]
    guarded.upload_folder(f"{owner}/new", tmp_path / "new")
    guarded.upload_folder(f"{owner}-hidden/old")
    with browsing(guarded, guarded.token("read", owner)[1]) as web:
        tabs = (
            f"/models/{model}/{tab}" for tab in ("convert", "edit", "verify", "export", f"compare?other={owner}/new")
        )
        pages = [Page(web.get(url)) for url in ("/upload", "/import", "/batch", "/jobs", *tabs)]
        Page(web.get(f"/models/{model}/compare?other={owner}-hidden/old"), 403)

    assert {action for page in pages for action in page.values("form", "action", method="post")} == {"/sign-out"}
    assert "Only in the second" in pages[-1].text
    assert "Bears on the logits" not in pages[-1].text
    assert f"{owner}-hidden/old" not in pages[-1].values("option", "value")


def test_the_plot_of_differences_has_a_column_for_every_block():
    def block(number, name, error):
        return BlockDifference(block=number, name=name, tensors=1, differing=1, max_error=error, relative_error=error)

    bars = plot_differences([block(None, "embeddings", 1e-3), block(1, "a", 1.4), block(None, "head", None)], 3).marks

    assert [bar.label for bar in bars] == ["In", "0", "1", "2", "Out"]
    assert Plot.zero == bars[1].y == bars[3].y > bars[0].y > bars[2].y > bars[4].y == Plot.top
