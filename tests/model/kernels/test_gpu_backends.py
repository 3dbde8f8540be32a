"""Each back end against the reference in float64, on the same rounded inputs."""

import pytest
import torch
from torch.testing import assert_close

from blockport.model.cache import Cache
from blockport.model.kernels import get_backend

REFERENCE = get_backend("reference", "cpu")
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
OPTIONAL = pytest.mark.backends("triton", "mamba_ssm")


@pytest.fixture
def dtype():
    return torch.float32


@pytest.fixture
def draw(device, dtype):
    """Arguments for each kernel. With `scattered`, no axis has its usual stride and NaN lies between the values."""

    def draw(kernel, time, *sizes, state=True, scattered=False, batch=2):
        def place(values, dtype=dtype):
            if not scattered:
                return values.to(device, dtype)
            room = torch.full([2 * size + 1 for size in values.shape[::-1]], torch.nan, dtype=dtype, device=device)
            return room[(slice(1, None, 2),) * values.dim()].permute(*range(values.dim())[::-1]).copy_(values)

        def normal(*shape, dtype=dtype):
            return place(torch.randn(shape), dtype)

        def decays(*shape):
            """Mostly mild, so that states last, with some that keep the state whole and some that wipe it."""
            factors = torch.tensor([0.0, 3000.0] + [0.1] * 48)[torch.randint(50, shape)]
            return place(-torch.randn(shape).abs() * factors, torch.float32)

        if kernel == "causal_conv":
            channels, taps, activation, biased = sizes
            inputs = [normal(batch, time, channels), normal(channels, taps), normal(channels) if biased else None]
            return [*inputs, activation, normal(batch, taps - 1, channels) if state else None]
        *shape, groups, n = sizes
        if kernel == "selective_scan":
            rates = [place(torch.rand(batch, time, *shape), torch.float32), decays(*shape, n)]
        else:
            rates = [decays(batch, time, shape[0])]
        B, C = (normal(batch, time, groups, n) for _ in "BC")
        return [
            normal(batch, time, *shape),
            *rates,
            B,
            C,
            normal(batch, *shape, n, dtype=torch.float32) if state else None,
        ]

    return draw


def assert_matches(backend, kernel, arguments):
    tensors = [each for each in arguments if torch.is_tensor(each)]
    before = [each.clone() for each in tensors]
    found = getattr(backend, kernel)(*arguments)
    exact = getattr(REFERENCE, kernel)(*(each.double() if torch.is_tensor(each) else each for each in arguments))
    assert_close(tensors, before, rtol=0, atol=0)
    dtype = arguments[0].dtype
    if kernel == "causal_conv":
        assert found[0].dtype is dtype
        assert_close(found[0].double(), exact[0], rtol=torch.finfo(dtype).eps, atol=1e-5)
        assert_close(found[1], exact[1].to(dtype), rtol=0, atol=0)
        return
    tolerance = 1e-5
    if (backend.name, kernel) == ("mamba_ssm", "ssd_scan") and arguments[0].size(1) > 1:
        # It takes differences of running sums in float32, and may multiply half-precision inputs in TF32.
        tolerance = 4e-3 if arguments[0].is_cuda and dtype is not torch.float32 else 1e-4
    for ours, theirs in zip(found, exact, strict=True):
        assert (ours.dtype, ours.shape) == (torch.float32, theirs.shape)
        assert (ours - theirs).abs().max() < tolerance * theirs.abs().max()


# The sizes are channels, taps, activation, bias; or channels, groups, n; or heads, head size, groups, n.
SHARED = [
    ("causal_conv", 19, (136, 4, "silu", True), {}),
    ("causal_conv", 2, (8, 4, "identity", False), {"scattered": True}),
    ("causal_conv", 2, (8, 4, "silu", True), {"state": False}),
    ("causal_conv", 5, (8, 2, "silu", True), {"batch": 1}),
    ("causal_conv", 1, (7, 3, "silu", True), {"scattered": True}),
    ("causal_conv", 1, (7, 4, "identity", False), {"state": False}),
    ("selective_scan", 11, (6, 2, 5), {"state": False, "scattered": True}),
    ("selective_scan", 3, (20, 1, 16), {"state": False, "batch": 1}),
    ("selective_scan", 1, (6, 2, 5), {"scattered": True}),
    ("selective_scan", 1, (70, 1, 16), {"state": False}),
    ("ssd_scan", 131, (2, 5, 1, 3), {"batch": 1}),
    ("ssd_scan", 7, (4, 3, 2, 5), {"scattered": True}),
    ("ssd_scan", 64, (1, 16, 1, 16), {"state": False, "batch": 1}),
    ("ssd_scan", 1, (4, 3, 2, 5), {"scattered": True}),
    ("ssd_scan", 1, (1, 20, 1, 70), {"state": False}),
]
BEYOND_MAMBA_SSM = [
    ("causal_conv", 18, (8, 7, "silu", True), {"scattered": True}, "2 to 4 taps, not 7"),
    ("causal_conv", 3, (8, 1, "silu", True), {}, "2 to 4 taps, not 1"),
    ("causal_conv", 3, (8, 4, "gelu", True), {}, "no gelu activation"),
    ("causal_conv", 3, (7, 4, "silu", True), {}, "multiple of 8 channels, not 7"),
    ("selective_scan", 9, (6, 2, 5), {"scattered": True}, "no initial state"),
    ("selective_scan", 2, (2, 1, 257), {"state": False, "batch": 1}, "up to 256, not 257"),
]
ONE_OF_EACH = [SHARED[3], SHARED[7], SHARED[12]]


def ids(cases):
    return ["-".join(map(str, [kernel, time, *sizes])) for kernel, time, sizes, *_ in cases]


def each_of(cases):
    return pytest.mark.parametrize("case", cases, ids=ids(cases))


@DTYPES
@each_of(SHARED)
def test_kernels_match_the_reference(backend, draw, case):
    kernel, time, sizes, options = case
    assert_matches(backend, kernel, draw(kernel, time, *sizes, **options))
    assert not backend.declined


@each_of(BEYOND_MAMBA_SSM)
def test_only_the_adapter_falls_back_outside_its_limits(backend, draw, case):
    kernel, time, sizes, options, reason = case
    assert_matches(backend, kernel, draw(kernel, time, *sizes, **options))
    declined = [(which, reason in why) for which, why in backend.declined]
    assert declined == ([(kernel, True)] if backend.name == "mamba_ssm" else [])


@pytest.mark.backends("triton")
def test_heads_and_states_larger_than_a_tile(backend, draw):
    assert_matches(backend, "ssd_scan", draw("ssd_scan", 66, 1, 67, 1, 35, batch=1))


@pytest.mark.backends("triton")
@each_of([("causal_conv", 3, (4, 2, "silu", True)), ("selective_scan", 3, (4, 1, 2)), ("ssd_scan", 3, (1, 4, 1, 2))])
@pytest.mark.parametrize("axis", [0, 1], ids=["batch", "time"])
@pytest.mark.parametrize("dtype", [torch.float16], ids=["float16"])
def test_offsets_beyond_32_bits(backend, draw, case, axis):
    kernel, time, sizes = case
    x, *others = draw(kernel, time, *sizes, batch=3)
    # The stride fits in 32 bits, and twice the stride does not. On a CPU, the untouched pages take no memory.
    strides = [2**30 if each == axis else stride for each, stride in enumerate(x.stride())]
    assert_matches(backend, kernel, [x.new_empty_strided(x.shape, strides).copy_(x), *others])
    assert not backend.declined


@pytest.mark.backends("mamba_ssm")
def test_a_float32_model_is_never_rounded_to_tf32(backend, draw, monkeypatch):
    monkeypatch.delenv("TRITON_F32_DEFAULT")
    arguments = draw("ssd_scan", 3, 1, 4, 1, 4, batch=1)
    backend.ssd_scan(*arguments[:2], *(each.bfloat16() for each in arguments[2:4]), None)
    assert not backend.declined
    assert_matches(backend, "ssd_scan", arguments)
    assert backend.declined == {("ssd_scan", "mamba-ssm's chunked scan would round float32 to TF32")}


@OPTIONAL
@each_of(ONE_OF_EACH)
def test_gradients_and_float64_fall_back(backend, draw, case):
    kernel, time, sizes, options = case
    arguments = draw(kernel, time, *sizes, **options)
    wide = [each.double() if torch.is_tensor(each) else each for each in arguments]
    assert_close(getattr(backend, kernel)(*wide), getattr(REFERENCE, kernel)(*wide))
    x = arguments[0].requires_grad_()
    found, expected = (
        torch.autograd.grad(getattr(each, kernel)(*arguments)[0].sum(), x) for each in (backend, REFERENCE)
    )
    assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert backend.declined == {(kernel, "gradients are needed"), (kernel, "float64 is not supported")}


MIXERS = [
    {"type": "mamba", "d_inner": 8, "state_size": 5, "dt_rank": 3},
    {"type": "mamba_2", "d_inner": 8, "d_xb": 4, "state_size": 4, "dt_rank": 3},
    {"type": "ssd", "d_inner": 8, "head_size": 4, "head_groups": 1, "state_size": 4},
    {"type": "discrete_mamba_2", "d_inner": 8, "n_qk_heads": 1, "n_v_heads": 2, "state_size": 4},
]


@pytest.mark.parametrize("mixer", MIXERS, ids=lambda mixer: mixer["type"])
@torch.no_grad()
def test_a_model_reads_a_prompt_and_decodes(backend, device, make_model, mixer):
    model = make_model({"block": {"mixer": mixer}}, num_blocks=1, dtype=torch.float32, backend="reference").to(device)
    tokens = torch.randint(23, (1, 7), device=device)
    expected, cache = model(tokens), Cache()
    model.backend = backend.name
    found = torch.cat([model(part, cache=cache) for part in tokens.split([5, 1, 1], 1)], 1)
    assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert not backend.declined
