"""The pages over HTTP, as a browser without JavaScript sees them."""

import html
import re
import shutil
from pathlib import Path

import pytest
import yaml

from blockport import convert, init, migrate_config
from blockport.converters.core.report import BlockResult
from blockport.service.web.plot import Plot, plot_errors
from blockport.service.web.texts.cards import render_card
from support.checkpoints import EXAMPLE, ROOT
from support.service.pages import HOSTILE, Page, browsing

TABS = ("", "/config", "/files", "/tensors", "/history", "/report", "/convert")


def test_the_zoo_is_searched_and_paged(server, web, owner, model):
    server.http.post("/api/repos/create", json={"name": f"{owner}/empty"})

    def found(**terms):
        links = Page(web.get("/", params={"search": owner, "format": "", "min_size": ""} | terms)).values("a", "href")
        return [link.rpartition("/")[2] for link in links if link.startswith("/models/")]

    assert found() == ["empty", "old"]
    assert found(mixer="mamba_2", format="fast_llm", parity="unverified", max_size="1MB") == ["old"]
    assert found(mixer="ssd") == found(min_size="1GB") == []
    (older,) = Page(web.get("/", params={"owner": owner, "limit": 1})).values("a", "href", rel="next")
    assert f"/models/{model}" in Page(web.get(f"/{older}")).values("a", "href")
    assert "no files yet" in Page(web.get(f"/{owner}/empty")).text
    assert "as 500MB" in Page(web.get("/?max_size=huge"), 422).text


def test_the_model_page_draws_its_blocks_and_marks_the_shared_ones(server, web, owner, tmp_path):
    init(ROOT / "examples" / "tiny-shared-hybrid.yaml", tmp_path / "model")
    revision = server.upload_folder(f"{owner}/shared", tmp_path / "model")["revision"]

    page = Page(web.get(f"/models/{owner}/shared", params={"revision": revision}))

    assert [each for each in page.values("li", "class") if "slab" in each] == ["slab ssd", "slab attention shared"] * 2
    assert f'from_pretrained("{owner}/shared", revision="{revision}")' in page.text
    tensors = Page(web.get(f"/models/{owner}/shared/tensors?search=EMBED")).text
    assert "256 \N{MULTIPLICATION SIGN} 48" in tensors
    assert "mixer." not in tensors


def test_the_links_that_hub_clients_print_lead_to_the_pages(server, web, model, refusal):
    (revision,) = server.history(model)
    for link, tab in (("", ""), (f"/commit/{revision}", ""), ("/tree/main/", "/files"), ("/blob/main/a/b", "/files")):
        assert Page(web.get(f"/{model}{link}")).path == f"/models/{model}{tab}"
    assert web.get(f"/{model}/resolve/main/metadata.yaml").content == (EXAMPLE / "metadata.yaml").read_bytes()
    assert "no route" in refusal(server.http.get("/v1/modles"), 404, "not-found")


def test_hostile_names_stay_text(server, web, owner, tmp_path):
    folder = shutil.copytree(EXAMPLE, tmp_path / "model")
    (folder / f"{HOSTILE}#?.txt").write_bytes(b"content")
    archive = Path(shutil.make_archive(tmp_path / "model", "zip", folder))
    assert server.upload(f"{owner}/m", [(archive.name, archive.read_bytes())]).status_code == 201

    pages = {tab: Page(web.get(f"/models/{owner}/m{tab}")) for tab in TABS}

    assert HOSTILE in pages["/files"].text
    (link,) = (link for link in pages["/files"].values("a", "href") if link.endswith(".txt"))
    assert web.get(link).content == b"content"
    assert Page(web.get("/", params={"search": HOSTILE})).values("input", "value", name="search") == [HOSTILE]
    assert "<img" in Page(web.get(f"/models/{owner}/m", params={"revision": f"`{HOSTILE}`"}), 404).text
    config = {"hidden_size": 8, "embeddings": {"vocab_size": 8}, "blocks": {HOSTILE: {HOSTILE: 1}}}
    assert "<img" in Page(web.post("/migrate", data={"config": yaml.dump(config), "to": "fast-llm"}), 422).text


def test_a_card_is_markdown_that_runs_and_loads_nothing(web, model):
    card = (
        "---\nlicense: mit\n---\n# Title\n\n**bold** [notes](docs/notes.md) ![chart](https://example.org/a.png)\n\n"
        f"</textarea><script>alert(1)</script>{HOSTILE}<a href='javascript:alert(1)' id=main>link</a>"
        "<a href='http://['>broken</a><form action=/sign-out><p style='color: red'>styled</p></form>"
    )
    response = web.post(f"/models/{model}/card", data={"card": card})

    page = Page(response)
    assert '<h3 id="card-title">Title</h3>' in response.text
    assert "<strong>bold</strong>" in response.text
    notes, chart, *harmless = page.values("a", "href", rel="nofollow noopener noreferrer")
    assert re.fullmatch(f"/v1/models/{model}/revisions/[0-9a-f]+/files/docs/notes.md", notes)
    assert (chart, harmless) == ("https://example.org/a.png", ["", ""])
    assert "/sign-out" not in page.values("form", "action")
    assert "license" not in render_card(card, "/").html


def test_the_convert_form_offers_what_fits_and_keeps_what_was_typed(server, web, owner, model):
    targets = server.http.get(f"/v1/models/{model}/revisions/main").json()["architecture"]["targets"]

    page = Page(web.get(f"/models/{model}/convert"))

    assert page.values("input", "value", name="to") == [name for name, fit in targets.items() if fit["fits"]]
    assert f"llama{targets['hf:llama']['obstacles'][0]}" in page.text
    form = {"to": "fast-llm", "destination": f"{owner}/new"}
    for wrong in (
        {"to": "hf:llama"},
        {"to": ""},
        {"destination": HOSTILE},
        {"context_length": "x"},
        {"code_date": "x"},
    ):
        again = Page(web.post(f"/models/{model}/convert", data=form | wrong), 422)
        assert again.values("p", "class", role="alert")
        assert again.values("input", "value", name="destination") == [(form | wrong)["destination"]]


def test_a_checkpoint_that_cannot_tell_its_era_is_asked_for_a_date(server, web, owner, tmp_path):
    convert(EXAMPLE, tmp_path / "old", to="fast-llm")
    metadata = yaml.safe_load((tmp_path / "old" / "metadata.yaml").read_text())
    metadata["config"]["base_model"]["head"] |= {"type": "language_model_head", "logits_scale_factor": 2.0}
    (tmp_path / "old" / "metadata.yaml").write_text(yaml.safe_dump(metadata))
    server.upload_folder(f"{owner}/old", tmp_path / "old")

    pages = {tab: Page(web.get(f"/models/{owner}/old{tab}")) for tab in TABS}
    dated = Page(web.get(f"/models/{owner}/old/convert?code_date=2026-01-01"))

    assert "Code date" in pages[""].text
    assert not pages["/convert"].values("input", "value", name="to")
    assert "fast-llm" in dated.values("input", "value", name="to")
    assert dated.values("input", "value", name="code_date") == ["2026-01-01"]


def test_a_failed_check_shows_its_report_and_offers_a_retry(server, web, owner, example_files):
    metadata, (name, weights) = example_files
    header_end = 8 + int.from_bytes(weights[:8], "little")
    server.upload(f"{owner}/old", [metadata, (name, weights[:header_end].ljust(len(weights), b"\xff"))])
    form = {"to": "fast-llm", "destination": f"{owner}/new", "verify": "on"}
    url = Page(web.post(f"/models/{owner}/old/convert", data=form)).path
    server.finished(url.rpartition("/")[2])

    job, report = Page(web.get(url)), Page(web.get(f"{url}/report"))

    assert f"{url}/retry" in job.values("form", "action")
    assert f"{url}/report" in job.values("a", "href")
    assert "A check failed" in report.text
    assert "not published" in report.text


def test_a_batch_and_a_waiting_parity_check_have_pages(server, web, owner, model):
    body = {"models": [model], "destination": f"{owner}-new", "to": "fast-llm", "verify": False}
    batch = server.finished(server.http.post("/v1/batches", json=body).json()["id"])
    check = server.http.post("/v1/parity-checks", json={"source": model, "kernels": True, "device": "cuda"}).json()
    child = batch["result"]["items"][0]["job"]

    assert f"/jobs/{child}" in Page(web.get(f"/jobs/{batch['id']}")).values("a", "href")
    assert "Done, but unverified" in Page(web.get(f"/jobs/{child}")).text
    assert "Unverified" in Page(web.get(f"/models/{owner}-new/old/report")).text
    assert "Parity check" in Page(web.get(f"/jobs/{check['id']}")).text
    assert "Cancelled" in Page(web.post(f"/jobs/{check['id']}/cancel")).text
    assert {f"/jobs/{each}" for each in (batch["id"], child, check["id"])} < {
        *Page(web.get("/jobs")).values("a", "href")
    }


def test_the_plot_puts_an_error_above_its_tolerance_only_when_it_is_larger():
    results = [
        BlockResult(block=n, name="a", sublayer="mixer", passed=n < 2, max_error=0, relative_error=e, tolerance=1e-5)
        for n, e in enumerate([0.0, 1e-300, 1e-2, float("nan")])
    ]
    exact, small, large, undefined = plot_errors(results).marks

    assert (
        Plot.zero == exact.error_y > small.error_y > small.tolerance_y > large.error_y > undefined.error_y == Plot.top
    )
    assert Plot.left < exact.x < small.x < large.x < undefined.x < Plot.right


def test_a_pasted_config_is_migrated_as_by_the_command(web):
    path = ROOT / "examples" / "legacy-training.yaml"
    response = web.post("/migrate", data={"config": path.read_text().replace("\n", "\r\n"), "to": "fast-llm"})

    assert "training.test_iters" in Page(response).text
    assert migrate_config(path, to="fast-llm").text in html.unescape(response.text)
    assert "hybrid_block_layout" in Page(web.get("/migrate?example=true")).text


def test_uploading_tagging_and_deleting_work_without_javascript(server, web, owner, example_files):
    def upload(name, files, **more):
        form = {"model": name, **more, "code_date": ""}
        return web.post("/upload", data=form, files=[("files", each) for each in files])

    model = f"{owner}/model"
    assert Page(upload(model, example_files)).path == f"/models/{model}"
    assert "expected a checkpoint" in Page(upload(f"{model}-2", [("notes.txt", b"")]), 422).text
    assert "exists already" in Page(upload(model, example_files), 409).text
    assert Page(upload(model, example_files, consent="on")).path == f"/models/{model}"
    assert "owner/name" in Page(upload("nameless", example_files), 422).text
    Page(web.post(f"/models/{model}/tag", data={"tag": "v1"}))
    assert set(server.http.get(f"/v1/models/{model}").json()["tags"]) == {"main", "v1"}
    Page(web.post(f"/models/{model}/delete", data={"confirmation": "yes"}), 422)
    assert server.history(model)
    Page(web.post(f"/models/{model}/delete", data={"confirmation": model}))
    assert not server.history(model)


def test_bad_input_gets_a_page_that_says_so(web, model):
    for url in ("/nowhere", "/no/where", "/static/..%2Fsite.py", "/jobs/%00", f"/models/{model}/report?number=1"):
        Page(web.get(url), 404)
    for url in ("/?cursor=x", "/?parity=x", "/?search=%00", "/?min_size=1e999", "/jobs?status=x", "/models/a--b/c"):
        Page(web.get(url), 422)
    for url in ("/migrate", "/upload", f"/models/{model}/convert", f"/models/{model}/tag"):
        for body in (b"", b"\xff=%ff&&=", b"a=1&" * 200, b"to=fast-llm&config=%22%5Cud800%22%3A+1&tag=%00"):
            Page(web.post(url, content=body), 422)


def test_signing_in_leads_back_and_a_session_ends_with_its_token(guarded, owner):
    token, secret = guarded.token("write", owner)
    with browsing(guarded) as web:
        assert Page(web.get("/jobs?status=failed"), 401).values("input", "value", name="next") == [
            "/jobs?status=failed"
        ]
        wrong = web.post("/sign-in", data={"token": secret[:-1]})
        assert "not one of this server's" in Page(wrong, 401).text
        assert secret[:-1] not in wrong.text

        for wanted, reached in (("/jobs", "/jobs"), ("//example.org", "/"), ("/\\example.org", "/"), ("/\t/a", "/")):
            answer = web.post("/sign-in", data={"token": secret, "next": wanted}, follow_redirects=False)
            assert answer.headers["location"] == reached
        assert {"HttpOnly", "SameSite=lax"} < set(answer.headers["set-cookie"].split("; "))
        assert secret not in answer.headers["set-cookie"]
        assert "No models yet" in Page(web.get("/")).text
        Page(web.post("/sign-out"), 401)

    with browsing(guarded, secret) as web:
        assert Page(web.post("/example")).path == f"/models/{owner}/legacy-hybrid"
        Page(web.post(f"/models/{owner}/legacy-hybrid/delete", data={"confirmation": f"{owner}/legacy-hybrid"}), 403)
        guarded.revoke(token)
        assert "Sign in again" in Page(web.get("/"), 401).text
        assert web.get("/v1/models").status_code == 401


def test_only_a_session_grant_is_a_session(guarded, owner):
    grant = guarded.announce(f"{owner}/model", b"content")[0]["complete_url"].partition("=")[2]
    with browsing(guarded) as web:
        for cookie in (grant, "", "a.b"):
            Page(web.get("/", headers={"Cookie": f"blockport_session={cookie}"}), 401)


@pytest.mark.parametrize(
    "headers",
    [{}, {"Origin": "null"}, {"Origin": "http://127.0.0.1"}, {"Sec-Fetch-Site": "same-site"}],
    ids=["no origin", "sandbox", "other port", "sibling"],
)
def test_a_session_changes_nothing_from_another_site(guarded, owner, headers):
    _, secret = guarded.token("admin", owner)
    model = guarded.upload_folder(f"{owner}/old")["model"]
    conversion = {"source": model, "destination": model, "to": "fast-llm"}
    with browsing(guarded, secret) as web:
        del web.headers["Origin"]
        web.headers.update(headers)
        for response in (
            web.post(f"/models/{model}/delete", data={"confirmation": model}),
            web.post("/example"),
            web.post("/sign-in", data={"token": secret}),
            web.post("/sign-out"),
            web.post("/v1/conversions", json=conversion),
            web.delete(f"/v1/models/{model}"),
        ):
            assert "own pages" in Page(response, 403).text
        Page(web.get(f"/models/{model}"))
        assert web.delete(f"/v1/models/{model}", headers={"Sec-Fetch-Site": "same-origin"}).status_code == 204


def test_a_server_without_tokens_refuses_forms_from_another_site(server, web, model):
    Page(web.post(f"/models/{model}/delete", data={"confirmation": model}, headers={"Origin": "null"}), 403)
    assert server.history(model)


def test_the_pages_do_not_name_a_private_source(guarded, owner):
    guarded.upload_folder(f"{owner}-hidden/old")
    guarded.finished(guarded.convert(f"{owner}-hidden/old", f"{owner}/new").json()["id"])
    with browsing(guarded, guarded.token("read", owner)[1]) as web:
        responses = [web.get(f"/models/{owner}/new{tab}") for tab in TABS]

    assert "Converted from a private model" in Page(responses[0]).text
    assert [(each.status_code, f"{owner}-hidden" in each.text) for each in responses] == [(200, False)] * len(TABS)
