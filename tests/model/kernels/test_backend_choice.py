"""Which back end a device gets, with the GPU and the optional packages pretended."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from blockport.errors import MissingDependencyError, UsageError
from blockport.model.kernels import available_backends, fused, get_backend, loaders, reference, registry

MODULES = {"triton": "triton_kernels", "mamba_ssm": "mamba_adapter"}


@pytest.fixture(autouse=True)
def _nothing_loaded(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(
        registry, "_BACKENDS", {name: replace(each, loaded={}) for name, each in registry._BACKENDS.items()}
    )


@pytest.fixture
def install(monkeypatch):
    """One GPU and no packages, until a back end is installed with these kernels in place of the reference's."""
    trials = loaders._self_test_inputs
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(loaders, "_self_test_inputs", lambda time, _: trials(time, torch.device("cpu")))
    for package in ("triton", "mamba_ssm", "causal_conv1d"):
        monkeypatch.setitem(sys.modules, package, None)
    for module in [each for each in sys.modules if any(f"kernels.{ours}" in each for ours in MODULES.values())]:
        monkeypatch.delitem(sys.modules, module)

    def install(backend, **kernels):
        module = SimpleNamespace(**{**vars(reference), **kernels})
        monkeypatch.setitem(sys.modules, f"blockport.model.kernels.{MODULES[backend]}", module)

    return install


@pytest.mark.parametrize("installed", [[], ["triton"], ["mamba_ssm"], ["triton", "mamba_ssm"]])
def test_a_gpu_gets_the_best_that_is_installed(install, installed):
    for each in installed:
        install(each)
    assert available_backends("cuda") == ["reference", "torch", *installed]
    assert get_backend(None, "cuda").name == ["torch", *installed][-1]
    assert get_backend(None, "cuda").attention is fused.attention
    assert (available_backends("cpu"), get_backend(None, "cpu").name) == (["reference", "torch"], "torch")


@pytest.mark.parametrize(("wanted", "extra"), [("triton", "triton"), ("mamba_ssm", "gpu")])
def test_naming_one_that_cannot_run_says_why(install, wanted, extra):
    with pytest.raises(MissingDependencyError, match=rf"is not installed\. .*\.\[{extra}\]"):
        get_backend(wanted, "cuda")
    with pytest.raises(UsageError, match="cannot run on cpu: it needs a CUDA GPU"):
        get_backend(wanted, "cpu")
    with pytest.raises(UsageError, match="cannot run on cuda:1: torch finds no such GPU"):
        get_backend(wanted, "cuda:1")


def test_the_interpreter_is_used_only_by_name(install, monkeypatch):
    install("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert (get_backend("triton", "cpu").name, get_backend(None, "cpu").name) == ("triton", "torch")


def no_compiler(*_):
    raise RuntimeError("Failed to find C compiler")


def forgetful(*arguments):
    return reference.ssd_scan(*arguments[:-1], None)


@pytest.mark.parametrize(("kernel", "reason"), [(no_compiler, "C compiler"), (forgetful, "not close")])
def test_one_that_fails_its_trial_is_passed_over_with_a_warning(install, kernel, reason):
    install("triton", ssd_scan=kernel)
    random_state = torch.get_rng_state()
    with pytest.warns(RuntimeWarning, match=reason):
        assert get_backend(None, "cuda").name == "torch"
    with pytest.raises(UsageError, match=f"triton's ssd_scan failed .*{reason}"):
        get_backend("triton", "cuda")
    assert torch.equal(torch.get_rng_state(), random_state)
