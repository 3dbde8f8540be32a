"""The checks, `load` and `generate` work on CUDA. Without a GPU, a pretend one shows any tensor on the wrong device."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

import blockport
from blockport.converters.parity import against_transformers
from blockport.model.kernels import Declined, get_backend, registry
from support import hub_models
from support.checkpoints import EXAMPLE, EXAMPLE_LOGITS, ROOT
from support.pretend_cuda import pretend_cuda

ATTENTION = {"type": "attention", "heads": 4, "head_groups": 2, "rotary": {"type": "yarn"}}
BLOCKS = {
    "full": {"mixer": ATTENTION, "mlp": {}},
    "window": {"mixer": {**ATTENTION, "window_size": 9}, "mlp": {"type": "moe", "experts": 3}},
    "latent": {"mixer": {"type": "latent_attention", "heads": 3, "key_value_rank": 7, "head_size": 6}},
    "mamba": {"mixer": {"type": "mamba"}},
    "mamba_2": {"mixer": {"type": "mamba_2", "d_inner": 24, "d_xb": 8, "state_size": 4}},
    "discrete": {"mixer": {"type": "discrete_mamba_2", "d_inner": 24, "n_qk_heads": 2, "n_v_heads": 6}},
    "ssd": {"mixer": {"type": "ssd", "state_size": 4, "head_size": 8, "chunk_size": 32}},
    "gdn": {"mixer": {"type": "gdn", "key_heads": 2, "value_heads": 4, "key_head_dim": 6, "value_head_dim": 6}},
    "kda": {"mixer": {"type": "kda", "heads": 3, "head_dim": 5}},
}


@pytest.fixture(scope="module")
def source(factory):
    return factory.make(BLOCKS, noise=0.1)


@pytest.fixture
def pretend():
    with pretend_cuda() as device:
        yield device


@pytest.fixture
def cuda(request):
    """This is the real GPU where there is one."""
    pretend = None if torch.cuda.is_available() else request.getfixturevalue("pretend")
    yield "cuda"
    assert pretend is None or pretend.calls > 100


@pytest.mark.skipif(torch.cuda.is_available(), reason="The real GPU is tested instead.")
def test_the_pretend_device_refuses_what_cuda_refuses(pretend):
    there, here = torch.ones(3, device="cuda"), torch.ones(3)
    assert [str(each.device) for each in (there[1:] * 2, here.to(there), there.cpu())] == ["cuda:0", "cuda:0", "cpu"]
    for mistake in (lambda: there + here, lambda: here[there.long()], there.numpy):
        with pytest.raises((RuntimeError, TypeError), match=r"(?i)cuda"):
            mistake()


@pytest.mark.on_the_device
def test_a_loaded_model_computes_and_generates_as_on_the_cpu(source, cuda):
    on_cpu, model, prompts = blockport.load(source), blockport.load(source, device=cuda), [[5, 6, 7, 8], [9]]
    tokens = torch.arange(40)[None]
    logits = model(tokens.to(cuda))
    assert logits.device == torch.device("cuda", 0)
    hub_models.assert_close(logits.cpu(), on_cpu(tokens))
    assert model.generate(prompts, max_new_tokens=4) == on_cpu.generate(prompts, max_new_tokens=4)
    sampled = [model.generate(prompts, max_new_tokens=3, temperature=1.0, top_p=0.9, seed=1) for _ in range(2)]
    assert sampled[0] == sampled[1]


@pytest.mark.slow
@pytest.mark.on_the_device
def test_a_cast_and_the_kernels_pass(factory, source, cuda):
    report = blockport.verify(source, factory.alter(source, dtype=torch.float16), kernels=True, device=cuda)
    assert (report.verified, report.environment.device) == (True, "cuda")


@pytest.mark.on_the_device
def test_a_fault_is_placed(factory, cuda):
    source = factory.make({name: BLOCKS[name] for name in ("full", "ssd")})
    faulty = factory.alter(source, lambda weights: weights["decoder.1.mixer.out_proj.weight"].mul_(1.1))
    check = blockport.verify(source, faulty, device=cuda).checks["logits"]
    assert (check.status, check.first_block) == ("failed", 1)


@pytest.mark.on_the_device
def test_recorded_logits_pass(cuda):
    assert blockport.verify(EXAMPLE, reference=EXAMPLE_LOGITS, device=cuda).checks["independent"].status == "passed"


@pytest.mark.on_the_device
@pytest.mark.parametrize("whole_model_bytes", [2**28, 0], ids=["whole", "a layer at a time"])
def test_transformers_agrees(tmp_path, monkeypatch, whole_model_bytes, request):
    hub_models.build("granitemoehybrid").save_pretrained(tmp_path)
    monkeypatch.setattr(against_transformers, "WHOLE_MODEL_BYTES", whole_model_bytes)
    check = blockport.verify(tmp_path, device=request.getfixturevalue("cuda")).checks["independent"]
    assert check.status == "passed", check.detail


@pytest.mark.slow
@pytest.mark.parametrize("version", [4, 5])
def test_transformers_leaves_installed_kernels_alone_during_a_check(tmp_path, with_transformers, version):
    environment = with_transformers(version)
    environment["PYTHONPATH"] = os.pathsep.join([environment.get("PYTHONPATH", ""), str(ROOT / "tests")])
    folders = [tmp_path / name for name in ("mamba", "bamba")]
    for folder, name in zip(folders, ("mamba/plain", "bamba/one-group"), strict=True):
        hub_models.build(name).save_pretrained(tmp_path / "saved" / name)
        blockport.convert(tmp_path / "saved" / name, folder, to="hf")
    command = [sys.executable, Path(__file__).with_name("verify_with_kernel_packages.py"), *folders]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    results = [json.loads(line) for line in done.stdout.splitlines()]
    assert [(each["status"], each["otherwise"]) for each in results] == [("passed", True)] * 2, (results, done.stderr)


def test_grouped_attention_in_float32_avoids_the_kernel_that_builds_every_score(pretend, monkeypatch):
    def attend(q, k, v, *arguments, enable_gqa=False, **options):
        calls.append((k.size(1), enable_gqa))
        return real(q, k, v, *arguments, enable_gqa=enable_gqa, **options)

    calls, real = [], F.scaled_dot_product_attention
    monkeypatch.setattr(F, "scaled_dot_product_attention", attend)
    q, k, v = (torch.randn(1, heads, 7, 8, device="cuda") for heads in (6, 2, 2))
    found = get_backend("torch", "cuda").attention(q, k, v, 0.3, None, None, 0.0)
    assert calls == [(6, False)]
    hub_models.assert_close(found, get_backend("reference", "cuda").attention(q, k, v, 0.3, None, None, 0.0))


def test_the_fallbacks_of_a_model_are_found_under_either_name_of_its_device(pretend):
    def decline(*_):
        raise Declined("not written yet")

    registry.register_backend("trial", lambda device: get_backend("torch", device).override("trial", attention=decline))
    blockport.load(EXAMPLE, device="cuda:0", backend="trial").generate([[1, 2]], max_new_tokens=1)
    assert get_backend("trial", "cuda").declined == {("attention", "not written yet")}


@pytest.mark.skipif(torch.cuda.is_available(), reason="This GPU works.")
def test_a_gpu_that_is_counted_but_cannot_be_used_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # So it is where the driver is too old.
    with pytest.raises(blockport.UsageError, match=r"cannot use it.*driver"):
        blockport.load(EXAMPLE, device="cuda")
