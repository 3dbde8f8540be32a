"""The torch back end gives the same values and gradients as the reference kernels."""

import subprocess
import sys

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from blockport.errors import UsageError
from blockport.model.kernels import (
    Declined,
    available_backends,
    backend_names,
    get_backend,
    register_backend,
    registry,
    selective,
)

FAST, REFERENCE = get_backend("torch", "cpu"), get_backend("reference", "cpu")


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def rate(*shape):
    """Mostly mild, so that states last, with a few that wipe the state."""
    return normal(*shape).abs() * torch.where(torch.rand(shape) < 0.02, 3000.0, 0.1)


def delta_rule(time, decays):
    q, k = (F.normalize(normal(2, time, 3, 5), dim=-1) for _ in "qk")
    return [q, k, normal(2, time, 3, 4), -rate(2, time, 3, decays), normal(2, time, 3).sigmoid(), normal(2, 3, 5, 4)]


def selective_scan(time, groups):
    B, C = normal(2, 2, time, groups, 5)
    return [normal(2, time, 12), normal(2, time, 12).abs(), -rate(12, 5), B, C, normal(2, 12, 5)]


def ssd_scan(time, groups):
    return [normal(2, time, 6, 4), -rate(2, time, 6), *normal(2, 2, time, groups, 5), normal(2, 6, 4, 5)]


def causal_conv(time, taps):
    return [normal(2, time, 7), normal(7, taps), normal(7), "silu", normal(2, taps - 1, 7)]


def assert_same_values_and_gradients(kernel, arguments):
    floats = [each for each in arguments if torch.is_tensor(each) and each.is_floating_point()]
    before = [each.clone() for each in floats]
    fast, plain = getattr(FAST, kernel), getattr(REFERENCE, kernel)
    assert_close(fast(*arguments), plain(*arguments), rtol=1e-9, atol=1e-9)
    assert_close(floats, before, rtol=0, atol=0)

    def gradients(function):
        outputs = function(*arguments)
        total = sum(each.sin().sum() for each in (outputs if isinstance(outputs, tuple) else [outputs]))
        return torch.autograd.grad(total, floats)

    for each in floats:
        each.requires_grad_()
    assert_close(gradients(fast), gradients(plain), rtol=1e-8, atol=1e-8)


STATEFUL = [
    (causal_conv, 1),
    (causal_conv, 4),
    (selective_scan, 1),
    (selective_scan, 3),
    (ssd_scan, 1),
    (ssd_scan, 2),
    (delta_rule, 1),
    (delta_rule, 5),
]


@pytest.mark.parametrize(("time", "initial_state"), [(1, True), (1, False), (2, True), (64, False), (129, True)])
@pytest.mark.parametrize(("make", "size"), STATEFUL)
def test_stateful_kernels_match_the_reference(make, size, time, initial_state, monkeypatch):
    monkeypatch.setattr(selective, "CPU_BLOCK_VALUES", 7 * 2 * 12 * 5)
    *arguments, state = make(time, size)
    assert_same_values_and_gradients(make.__name__, [*arguments, state if initial_state else None])


def test_the_selective_scan_saves_few_states_for_its_backward_pass(monkeypatch):
    monkeypatch.setattr(selective, "CPU_BLOCK_VALUES", 1)
    arguments, saved = [each.requires_grad_() for each in selective_scan(400, 1)], []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.numel()), lambda _: None):
        FAST.selective_scan(*arguments)
    assert sum(saved) - sum(each.numel() for each in arguments) == 20 * arguments[-1].numel()


def test_the_selective_scan_has_second_derivatives_and_suits_torch_func():
    x, *others = selective_scan(9, 3)

    def derivatives(backend):
        def total(x):
            return backend.selective_scan(x, *others)[0].sin().sum()

        leaf = x.clone().requires_grad_()
        (first,) = torch.autograd.grad(total(leaf), leaf, create_graph=True)
        return torch.autograd.grad(first.square().sum(), leaf), torch.func.vmap(torch.func.grad(total))(x[None])

    assert_close(derivatives(FAST), derivatives(REFERENCE), rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("backend", [FAST, REFERENCE], ids=lambda backend: backend.name)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("make", "size"), STATEFUL[2:])
def test_recurrences_keep_float32_accuracy(make, size, dtype, backend):
    *arguments, _ = (each.to(dtype) for each in make(150, size))
    exact = getattr(REFERENCE, make.__name__)(*(each.double() for each in arguments), None)
    with torch.autocast("cpu"):
        found = getattr(backend, make.__name__)(*arguments, None)
    for ours, theirs in zip(found, exact, strict=True):
        assert ours.dtype == torch.float32
        assert (ours - theirs).abs().max() < 2e-6 * theirs.abs().max()


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("window", [None, 1, 70, 500])
@pytest.mark.parametrize(("time", "keys"), [(1, 1), (1, 90), (20, 20), (131, 131), (70, 150)])
def test_attention_matches_the_reference(time, keys, window, padded):
    mask = torch.arange(keys) >= torch.tensor([[0], [keys * 2 // 3]]) if padded else None
    arguments = [normal(2, 6, time, 4), *normal(2, 2, 2, keys, 4), 0.7, window, mask, 0.0]
    assert_same_values_and_gradients("attention", arguments)


def test_a_window_counts_the_token_itself():
    zeros, values = torch.zeros(1, 1, 4, 4), torch.eye(4)[None, None]
    weights = REFERENCE.attention(zeros, zeros, values, 1.0, 2, None, 0.0)[0, 0]
    assert weights.tolist() == [[1, 0, 0, 0], [0.5, 0.5, 0, 0], [0, 0.5, 0.5, 0], [0, 0, 0.5, 0.5]]


@pytest.mark.parametrize(("activation", "gated"), [("silu", True), ("identity", True), ("squared_relu", False)])
def test_experts_match_the_reference(activation, gated):
    chosen = torch.tensor([0, 2, 3, 5])[torch.rand(11, 4).argsort()[:, :2]]
    layers = normal(6, 14 if gated else 7, 5), normal(6, 5, 7)
    assert_same_values_and_gradients("experts", [normal(11, 5), chosen, normal(11, 2), *layers, activation, gated])


@pytest.fixture
def _own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_BACKENDS", dict(registry._BACKENDS))


@pytest.mark.usefixtures("_own_registry")
def test_a_backend_is_chosen_by_device_and_falls_back():
    def narrow_conv(x, weight, *others):
        if weight.size(1) > 2:
            raise Declined("more than 2 taps")
        return "ours"

    register_backend("narrow", lambda _: FAST.override("narrow", causal_conv=narrow_conv), preferred_on=("cpu",))
    backend = get_backend(None, "cpu")
    assert (backend.name, get_backend(None, "meta").name) == ("narrow", "torch")
    assert backend.causal_conv(*causal_conv(3, 2)) == "ours"
    assert not backend.declined
    wide = causal_conv(3, 4)
    assert_close(backend.causal_conv(*wide), FAST.causal_conv(*wide))
    assert backend.declined == {("causal_conv", "more than 2 taps")}


@pytest.mark.usefixtures("_own_registry")
def test_a_backend_that_cannot_load_is_passed_over_unless_named():
    def load(device):
        raise Declined("it needs a GPU")

    register_backend("gpu_only", load, preferred_on=("cpu",))
    assert get_backend(None, "cpu").name == "torch"
    assert set(backend_names()) - set(available_backends("cpu")) >= {"gpu_only"}
    with pytest.raises(UsageError, match="cannot run on cpu: it needs a GPU"):
        get_backend("gpu_only", "cpu")
    with pytest.raises(UsageError, match="'cuda'; use one of reference, torch"):
        get_backend("cuda", "cpu")


def test_kernels_import_nothing_but_torch():
    script = "import sys, blockport.model.kernels; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    ours = {name for name in modules if name.startswith("blockport.") and ".kernels" not in name}
    assert ours == {"blockport.errors", "blockport.model"}
    assert not {"pydantic", "triton", "mamba_ssm", "causal_conv1d"} & set(modules)
