"""`verify --kernels` compares the back ends, and every check handles devices and precision alike."""

import json

import pytest
import torch
from typer.testing import CliRunner

import blockport
from blockport.cli.main import app
from blockport.converters.formats.reading import read_checkpoint
from blockport.converters.parity.execution import forward
from blockport.model.kernels import Declined, get_backend, registry
from support.checkpoints import EXAMPLE

BLOCKS = {
    "attention": {"mixer": {"type": "attention", "heads": 4, "window_size": 9}, "mlp": {"type": "moe", "experts": 3}},
    "mamba": {"mixer": {"type": "mamba"}},
    "ssd": {"mixer": {"type": "ssd", "state_size": 4, "head_size": 8, "chunk_size": 32}},
}


@pytest.fixture(scope="module")
def source(factory):
    return factory.alter(factory.make(BLOCKS, noise=0.1), dtype=torch.bfloat16)


@pytest.fixture
def add_backend(monkeypatch):
    monkeypatch.setattr(registry, "_BACKENDS", {name: registry._BACKENDS[name] for name in ("reference", "torch")})

    def add(**kernels):
        backend = get_backend("torch", "cpu").override("trial", **kernels)
        registry.register_backend("trial", lambda _: backend)

    return add


def test_every_back_end_is_compared_and_timed_in_both_types(source):
    result = CliRunner().invoke(app, ["verify", str(source), "--kernels", "--json"])
    check = json.loads(result.stdout)["checks"]["kernels"]
    assert (result.exit_code, check["status"]) == (0, "passed")
    runs = {(each["backend"], each["dtype"]) for each in check["backends"] if each["tokens_per_second"] > 0}
    assert runs >= {(name, dtype) for name in ("reference", "torch") for dtype in ("float32", "bfloat16")}


@pytest.mark.parametrize("fault", ["slightly", "decoding", "bfloat16"])
def test_a_wrong_kernel_is_caught(source, add_backend, fault):
    scan = get_backend("torch", "cpu").selective_scan

    def wrong(x, dt, A, B, C, state):
        y, state = scan(x, dt, A, B, C, None if fault == "decoding" else state)
        return y * {"slightly": 1.002, "decoding": 1, "bfloat16": 1 if x.dtype == torch.float32 else -3}[fault], state

    add_backend(selective_scan=wrong)
    check = blockport.verify(source, kernels=True).checks["kernels"]
    assert (check.status, check.first_block) == ("failed", 1)
    assert {each.backend for each in check.backends if not each.passed} == {"trial"}
    assert fault == "slightly" or fault in check.detail


def test_a_fall_back_is_reported(source, add_backend):
    def decline(*_):
        raise Declined("the state is too large")

    add_backend(ssd_scan=decline)
    check = blockport.verify(source, kernels=True).checks["kernels"]
    assert (check.status, check.fallbacks) == ("passed", ["trial passed on ssd_scan: the state is too large"])


@pytest.mark.parametrize("device", ["cuda:99", "tpu", "meta"])
def test_an_absent_device_is_refused_up_front(tmp_path, device):
    with pytest.raises(blockport.UsageError, match=device):
        blockport.verify(EXAMPLE, EXAMPLE, device=device)
    with pytest.raises(blockport.UsageError, match=device):
        blockport.convert(EXAMPLE, tmp_path / "out", to="blockport", verify=True, device=device, progress=pytest.fail)
    assert not list(tmp_path.iterdir())


def test_tf32_is_off_during_a_check_and_restored(monkeypatch):
    def switches():
        return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32

    seen, assign = set(), forward.assign
    monkeypatch.setattr(forward, "assign", lambda *arguments: (seen.add(switches()), assign(*arguments)))
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        blockport.verify(EXAMPLE, EXAMPLE, full_run=True)
        assert (seen, switches()) == ({(False, False)}, (True, True))
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


def test_progress_rises_to_its_total():
    calls = []
    blockport.verify(EXAMPLE, EXAMPLE, kernels=True, progress=lambda *call: calls.append(call))
    assert calls == sorted(calls)
    assert len(set(calls)) > 4
    assert calls[-1] == ("verifying", calls[0][2], calls[0][2])


def test_nothing_to_compare_with_is_refused():
    with pytest.raises(blockport.UsageError, match="nothing to compare"):
        blockport.verify(EXAMPLE)


def test_a_tensor_that_the_reader_skipped_fails_the_tensors_check(source, monkeypatch):
    checkpoint = read_checkpoint(source)
    forgetful = {**checkpoint.tensors, "head.final_norm.bias": checkpoint.tensors["head.final_norm.weight"]}
    monkeypatch.setattr(
        "blockport.converters.operations.verification.read_checkpoint",
        lambda *_, **__: checkpoint.replace(tensors=forgetful),
    )
    report = blockport.verify(source, source)
    assert (report.checks["tensors"].status, report.verified) == ("failed", False)
    assert "head.final_norm.bias" in report.checks["tensors"].detail
