"""`hf://` sources and uploads, through the real Hub client against a small Hub on loopback."""

import base64
import hashlib
import json
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants

import blockport
from blockport.converters.formats.hub_files import needed_files, shadowing_files
from blockport.converters.io import hub
from blockport.converters.io.source import LocalSource
from blockport.errors import UnavailableError
from support.adapters import save_adapter
from support.checkpoints import TOLERANCE
from support.hub_models import assert_close, assert_loads_as, assert_same_bits, logits_of, weights_of, write_tokenizer
from support.megatron import GPT, LEGACY, error_of

COMMIT = "c0ffee00" * 5
TOKEN = "hf_secret"
REASON = "Private repository storage limit reached"


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def misbehaves(self):
        """`faults` maps a part of a path to the status that it gets, or to None for silence."""
        for part, status in self.server.faults.items():
            if part in self.path:
                if status is None:
                    self.server.ended.wait()
                else:
                    self.reply(status, {"error": REASON}, X_Error_Message=REASON)
                return True
        return False

    def do_GET(self):
        files, path, url = self.server.files, self.path.partition("?")[0], self.server.url
        if self.misbehaves():
            return None
        if path == "/xet-token":
            headers = {"X_Xet_Cas_Url": f"{url}/cas", "X_Xet_Access_Token": "t", "X_Xet_Token_Expiration": 2**33}
            return self.reply(200, {"casUrl": f"{url}/cas", "accessToken": "t", "exp": 2**33}, **headers)
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.reply(401)
        if re.fullmatch(r"/api/models/(team/)?model(/revision/(main|v1|release%2Fv2))?", path):
            info = {"id": "team/model", "sha": COMMIT, "private": self.server.private}
            return self.reply(200, info | {"siblings": [{"rfilename": name} for name in files]})
        if (name := re.sub(f"^/(team/)?model/resolve/({COMMIT}|main|v1|release%2Fv2)/", "", path)) not in files:
            return self.reply(404)
        data, status = files[name], 200
        headers = {"ETag": f'"{hashlib.sha1(data).hexdigest()}"', "X_Repo_Commit": COMMIT}
        if "/cas/" in self.server.faults and name.endswith(".safetensors"):
            headers |= {"X_Xet_Hash": "b" * 64, "X_Xet_Refresh_Route": f"{url}/xet-token"}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            headers["Content_Range"] = f"bytes {span[1]}-{span[2]}/{len(data)}"
            data, status = data[int(span[1]) : int(span[2]) + 1], 206
        if self.command == "GET":
            self.server.sent[name] = self.server.sent.get(name, 0) + len(data)
        return self.reply(status, data, **headers)

    do_HEAD = do_GET

    def do_POST(self):
        body, url = self.rfile.read(int(self.headers["Content-Length"])), f"{self.server.url}/team/model"
        self.server.posted.append(self.path)
        if self.misbehaves():
            return None
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.reply(403)
        if "/preupload/" in self.path:
            files = json.loads(body)["files"]
            return self.reply(
                200, {"files": [{**each, "uploadMode": "regular", "shouldIgnore": False} for each in files]}
            )
        for line in map(json.loads, body.splitlines()) if "/commit/" in self.path else ():
            if line["key"] == "file":
                self.server.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del self.server.files[line["value"]["path"]]
        return self.reply(200, {"url": url, "commitUrl": f"{url}/commit/{COMMIT}", "commitOid": COMMIT})


@pytest.fixture
def server(saved, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.url, running.sent = f"http://127.0.0.1:{running.server_port}", {}
        running.private, running.faults, running.posted, running.ended = True, {}, [], threading.Event()
        running.files = {path.name: path.read_bytes() for path in saved("llama").folder.iterdir()}
        running.files |= dict.fromkeys(["pytorch_model.bin", "onnx/model.onnx", "onnx/config.json", "logo.png"], b"x")
        template = running.url + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": running.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        settings |= {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_DISABLE_TELEMETRY": True}
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield running
        running.ended.set()
        running.shutdown()


def test_convert_and_load_fetch_only_what_they_need_and_once(server, saved, tmp_path):
    report = blockport.convert("hf://team/model@v1", tmp_path / "out", to="hf")
    assert report.source.path == "hf://team/model@v1"
    assert_same_bits(weights_of(tmp_path / "out"), weights_of(saved("llama").folder))
    assert_loads_as("hf://team/model", saved("llama").logits)
    assert server.sent == {path.name: path.stat().st_size for path in saved("llama").folder.iterdir()}


def test_offline_mode_uses_the_cache(server, saved, monkeypatch):
    blockport.load("hf://team/model")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    server.files.clear()
    assert_loads_as("hf://team/model", saved("llama").logits)
    with pytest.raises(blockport.CheckpointError, match="not in the cache"):
        blockport.inspect("hf://team/model@v1")


def test_verify_takes_a_hub_model(server):
    assert blockport.verify("hf://team/model").checks["independent"].status == "passed"


def test_inspect_reads_headers_only(server, saved, tmp_path):
    saved("llama").model.save_pretrained(tmp_path / "shards", max_shard_size="100KB")
    server.files = {path.name: path.read_bytes() for path in (tmp_path / "shards").iterdir()}
    remote, local = blockport.inspect("hf://team/model"), blockport.inspect(tmp_path / "shards")
    assert remote == local.model_copy(update={"path": "hf://team/model"})
    shards = {name: data for name, data in server.files.items() if name.endswith(".safetensors")}
    assert {name: server.sent[name] for name in shards} == {
        name: 8 + int.from_bytes(data[:8], "little") for name, data in shards.items()
    }


def test_inspect_reads_only_the_listing_of_a_pickle(server, saved, tmp_path):
    state = weights_of(saved("llama").folder) | {"model.rotary_emb.inv_freq": torch.zeros(1 << 21)}
    torch.save(state, tmp_path / "weights.bin")
    del server.files["model.safetensors"]
    server.files["pytorch_model.bin"] = (tmp_path / "weights.bin").read_bytes()
    assert blockport.inspect("hf://team/model").parameters == saved("llama").model.num_parameters()
    assert server.sent["pytorch_model.bin"] < 1 << 20


@pytest.mark.parametrize("run", [GPT, LEGACY], ids=str)
def test_only_the_latest_iteration_of_a_megatron_run_is_fetched(run, server):
    server.files = {name: file.local.read_bytes() for name, file in LocalSource(run.checkpoint).walk()}
    server.files["iter_0000003/.metadata"] = b"x"
    assert blockport.inspect("hf://team/model").format == "megatron"
    assert error_of("hf://team/model", run.expected) < TOLERANCE
    assert "iter_0000003/.metadata" not in server.sent


def test_a_tokenizer_comes_without_the_weights_beside_it(server, saved, tmp_path):
    server.files |= {path.name: path.read_bytes() for path in write_tokenizer(tmp_path / "tokenizer").iterdir()}
    report = blockport.convert(saved("mamba").folder, tmp_path / "out", to="hf", tokenizer="hf://team/model")
    assert "tokenizer.json" in report.side_files
    assert "model.safetensors" not in server.sent


def test_a_model_that_would_be_refused_is_not_downloaded(server, tmp_path):
    server.files["config.json"] = b'{"model_type": "bert"}'
    with pytest.raises(blockport.CheckpointError, match=r"hf://team/model/config\.json: expected a model_type"):
        blockport.convert("hf://team/model", tmp_path / "out", to="blockport")
    assert list(server.sent) == ["config.json"]


def test_refusals(server, monkeypatch):
    for source in ("hf://", "hf://team/model/../other", "hf://../model", "hf://team/model@"):
        with pytest.raises(blockport.UsageError, match="Expected hf://owner/name"):
            blockport.inspect(source)
    with pytest.raises(blockport.CheckpointError, match="hf://team/model@v2: the Hub has no such model, revision"):
        blockport.inspect("hf://team/model@v2")
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(blockport.CheckpointError, match="refused access"):
        blockport.inspect("hf://team/model")


def upload(folder, destination, **options):
    return hub.upload(LocalSource(folder), destination, shadowing_files, **options)[0]


def test_upload_and_download_with_an_explicit_endpoint_and_token(server, saved, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    blockport.convert(saved("mamba").folder, tmp_path / "out", to="hf", max_shard_size="100KB")
    with pytest.raises(blockport.OutputError, match="refused access"):
        upload(tmp_path / "out", "team/model", endpoint=server.url)
    assert upload(tmp_path / "out", "team/model", endpoint=server.url, token=TOKEN) == COMMIT
    assert "model.safetensors" not in server.files
    commit = hub.HubCommit(hub.HubModel("team/model"), server.url, TOKEN)
    for name in needed_files(commit, tmp_path / "again"):
        commit.fetch(name, tmp_path / "again")
    assert commit.id == COMMIT
    assert_loads_as(tmp_path / "again", saved("mamba").logits)


def folder_of(names, tmp_path):
    (folder := tmp_path / "new").mkdir()
    for name in names:
        (folder / name).write_text("new")
    return folder


SHARDED = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors", "model.safetensors.index.json"]
PICKLED = ["pytorch_model-00001-of-00001.bin", "pytorch_model.bin.index.json"]
FAST_LLM = ["metadata.yaml", "model_0.safetensors"]
OTHERS = ["model.Q4.gguf", "model.onnx", "training_args.bin", "optimizer.pt", "tf_model.h5", "head.safetensors"]


@pytest.mark.parametrize(
    ("new", "shadowing", "harmless"),
    [
        (SHARDED, ["model-00001-of-00003.safetensors", "model.safetensors"], ["pytorch_model.bin", "metadata.yaml"]),
        (["model.safetensors"], [*SHARDED, *FAST_LLM, "blockport_report.json"], ["old/model.safetensors"]),
        (["pytorch_model.bin"], [*PICKLED, "model.safetensors"], []),
        (FAST_LLM, ["model_1.safetensors", "model.safetensors", "pytorch_model.bin"], []),
        (["tokenizer.json"], [], [*SHARDED, *FAST_LLM, "blockport_report.json"]),
    ],
)
def test_an_upload_removes_only_what_would_shadow_its_weights(server, tmp_path, new, shadowing, harmless):
    server.files = dict.fromkeys([*shadowing, *harmless, *OTHERS], b"old")
    upload(folder_of(new, tmp_path), "team/model")
    assert server.files == dict.fromkeys([*harmless, *OTHERS], b"old") | dict.fromkeys(new, b"new")


@pytest.mark.parametrize("destination", ["team/model", "team/model@v1"])
def test_a_private_upload_to_a_public_model_sends_nothing(server, tmp_path, destination):
    server.private, folder = False, folder_of(["model.safetensors"], tmp_path)
    with pytest.raises(blockport.UsageError, match=r"is public.*set `private` to false"):
        upload(folder, destination)
    assert server.posted == ["/api/repos/create"]
    upload(folder, destination, private=False)
    assert server.files["model.safetensors"] == b"new"


@pytest.mark.parametrize("place", ["/api/models/", "/config.json", "/model.safetensors", "/preupload/", "/commit/"])
def test_a_refusal_has_the_hubs_own_reason(server, tmp_path, place):
    server.faults = {place: 403}
    with pytest.raises(blockport.BlockportError, match=rf"refused access \({REASON}\)\. Check"):  # noqa: PT012
        blockport.inspect("hf://team/model")
        upload(folder_of(["model.safetensors"], tmp_path), "team/model")


TRANSFERS = """
import pathlib, sys
from huggingface_hub import constants
from blockport.converters.formats.hub_files import shadowing_files
from blockport.converters.io import hub
from blockport.converters.io.source import LocalSource

constants.HF_HUB_DOWNLOAD_TIMEOUT = float(sys.argv[1])
folder = pathlib.Path(sys.argv[2])
for line in sys.stdin:
    try:
        if line == "upload\\n":
            hub.upload(LocalSource(folder / "new"), "team/model", shadowing_files)
        else:
            commit = hub.HubCommit(hub.HubModel("team/model"))
            commit.remote("model.safetensors") if line == "headers\\n" else commit.fetch("model.safetensors", folder)
        print("done", flush=True)
    except Exception as error:
        print(type(error).__name__, flush=True)
"""


@pytest.fixture(params=[4, 5], ids=["requests", "httpx"])
def outcomes(request, server, with_transformers, tmp_path):
    """Runs transfers, each under its fault, with the `huggingface_hub` that a version of transformers uses."""
    environment = {name: value for name, value in with_transformers(request.param).items() if name[:3] != "HF_"}
    environment |= {"HF_ENDPOINT": server.url, "HF_TOKEN": TOKEN, "HF_HOME": str(tmp_path / "home")}
    environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_XET_TELEMETRY_ENABLED": "0"}
    environment |= {"HF_XET_CLIENT_RETRY_MAX_ATTEMPTS": "0", "HF_XET_CLIENT_RETRY_BASE_DELAY": "1ms"}
    folder_of(["config.json"], tmp_path)

    def run(seconds, *cases):
        command = [sys.executable, "-c", TRANSFERS, str(seconds), tmp_path]
        with subprocess.Popen(command, env=environment, stdin=-1, stdout=-1, text=True) as process:
            (watchdog := threading.Timer(60, process.kill)).start()
            try:
                for transfer, server.faults in cases:
                    print(transfer, file=process.stdin, flush=True)
                    yield process.stdout.readline().strip()
            finally:
                watchdog.cancel()

    return lambda *arguments: list(run(*arguments))


def test_a_silent_hub_is_a_passing_fault(outcomes):
    cases = [("download", {"/api/models/": None}), ("headers", {"/resolve/": None})]
    cases += [("upload", {place: None}) for place in ("/repos/create", "/api/models/", "/commit/")]
    assert outcomes(0.03, *cases) == ["UnavailableError"] * len(cases)


def test_a_busy_xet_store_is_a_passing_fault(outcomes):
    cases = [("download", {"/cas/": status}) for status in (429, 503, 403)]
    assert outcomes(10, *cases) == ["UnavailableError", "UnavailableError", "CheckpointError"]


def test_new_sessions_have_time_limits_and_the_programs_own_requests_have_none(server, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.03)
    server.faults = {"/api/models/": None}
    for _ in range(2):
        with pytest.raises(UnavailableError, match="try again later"):
            blockport.inspect("hf://team/model")
        huggingface_hub.close_session()
    assert huggingface_hub.get_session().get(server.url).request.extensions["timeout"]["read"] is None


def test_a_name_with_no_owner(server, saved):
    assert blockport.inspect("hf://model@v1").path == "hf://model@v1"
    assert_loads_as("hf://model", saved("llama").logits)


@pytest.mark.parametrize("name", ["team/model/runs/7", "team/model/runs/7/@release/v2", "model@release/v2/runs/7"])
def test_a_subfolder(name, server, saved, monkeypatch):
    server.files |= {f"runs/7/{path.name}": path.read_bytes() for path in saved("mistral").folder.iterdir()}
    assert blockport.inspect(f"hf://{name}").era == "mistral"
    assert_loads_as(f"hf://{name}", saved("mistral").logits)
    assert all(path.startswith("runs/7/") for path in server.sent)
    with pytest.raises(blockport.CheckpointError, match="such as hf://team/model/runs/7"):
        blockport.inspect("hf://team/model/runs")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_loads_as(f"hf://{name}", saved("mistral").logits)


@pytest.mark.parametrize("destination", ["hf://model", "hf://team/model/runs"])
def test_an_upload_needs_an_owner_and_takes_no_subfolder(destination, server, saved):
    with pytest.raises(blockport.UsageError, match="Name an owner, and no subfolder"):
        hub.upload(LocalSource(saved("llama").folder), destination, shadowing_files)
    assert not server.posted


def test_an_adapter_on_the_hub(server, saved, tmp_path):
    expected = save_adapter(saved("llama").folder, tmp_path / "adapter", target_modules=["v_proj"])
    files = {path.name: path.read_bytes() for path in (tmp_path / "adapter").glob("adapter_*")}
    server.files |= {f"lora/{name}": data for name, data in files.items()}
    assert_close(logits_of(blockport.load("hf://team/model", adapter="hf://team/model/lora")), expected)
    with pytest.raises(blockport.CheckpointError, match="--adapter"):
        blockport.inspect("hf://team/model/lora")
    server.files |= files
    assert "Merged the LoRA adapter" in blockport.inspect("hf://team/model").notes[-1]
    assert_loads_as("hf://team/model", expected)
    assert files.keys() <= set(shadowing_files(server.files, ["config.json", "model.safetensors"]))
