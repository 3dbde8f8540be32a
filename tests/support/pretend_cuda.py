"""A device that calls itself `cuda:0`, computes on the CPU, and refuses to mix devices as CUDA does.

Its tensors are ordinary ones whose storage carries a mark, so views and parameters inherit it.
"""

import contextlib
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from blockport.model.kernels import registry

GPU = torch.device("cuda", 0)
_ANSWERS = {Tensor.device: GPU, Tensor.is_cuda: True, Tensor.is_cpu: False}
_MAY_MIX = {"copy_", "type_as", "expand_as", "view_as", "_has_compatible_shallow_copy_type", "__set__"}
_INDEXING = {"__getitem__", "__setitem__"}


def on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "on_gpu", False)


def _tensors(values):
    """Subclasses, such as weights that are still on disk, move their own values."""
    return [each for each in tree_leaves(values) if type(each) in (Tensor, torch.nn.Parameter) and not each.is_meta]


def _mark(values, unless=()):
    for tensor in _tensors(values):
        if not any(tensor.untyped_storage() is other.untyped_storage() for other in unless):
            tensor.untyped_storage().on_gpu = True
    return values


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.on_gpu = torch.device(device).type == "cuda"
        return generator

    def __init__(self, device="cpu"):
        pass


class _Mode(TorchFunctionMode):
    calls = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__" and func.__self__ in _ANSWERS and on_gpu(args[0]):
            return _ANSWERS[func.__self__]
        if func in (Tensor.to, Tensor.cpu, Tensor.cuda):
            return self._move(name, *args, **kwargs)
        if func in (torch.device, torch._C._nn._parse_to):
            return func(*args, **kwargs)
        inputs = _tensors((args, kwargs))
        gpu = any(map(on_gpu, inputs))
        if gpu:
            self._check(name, args, inputs)
        if kwargs.get("device") is not None and (gpu := torch.device(kwargs["device"]).type == "cuda"):
            kwargs["device"] = "cpu"
        if kwargs.get("generator") and getattr(kwargs["generator"], "on_gpu", False) != gpu:
            raise RuntimeError(f"{name} got a generator of another device.")
        result = func(*args, **kwargs)
        self.calls += gpu
        return _mark(result, unless=inputs) if gpu and name != "__get__" else result

    @staticmethod
    def _check(name, args, inputs):
        if name in ("numpy", "__array__"):
            raise TypeError("A CUDA tensor cannot become a NumPy array.")
        on_cpu = [each for each in inputs if each.dim() and not on_gpu(each)]
        if name in _INDEXING and on_gpu(args[0]):  # CUDA takes indices from the CPU.
            on_cpu = [each for each in on_cpu if each.is_floating_point()]
        if on_cpu and name not in _MAY_MIX:
            raise RuntimeError(f"{name} got tensors on both cuda:0 and the CPU.")

    @staticmethod
    def _move(name, tensor, *args, **kwargs):
        copy = kwargs.pop("copy", False)
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs) if name == "to" else (torch.device(name), None)
        if args and isinstance(args[0], Tensor) and on_gpu(args[0]):
            device = GPU
        if device is not None and device.type == "meta":
            return tensor.to(device, dtype)
        gpu = on_gpu(tensor) if device is None else device.type == "cuda"
        moved = tensor.to(dtype or tensor.dtype, copy=copy or gpu != on_gpu(tensor))
        return _mark(moved) if gpu else moved


@contextlib.contextmanager
def pretend_cuda():
    """The result counts the operations that ran on the device. Only the back ends in plain torch exist there."""
    answers = {
        "device_count": 1,
        "current_device": 0,
        "synchronize": None,
        "get_device_name": "A pretend GPU",
        "get_device_capability": (9, 0),
        "get_device_properties": mock.Mock(major=9, minor=0, memory_clock_rate=2_600_000, memory_bus_width=5120),
        "mem_get_info": (2**36, 2**36),
        "memory_reserved": 0,
        "memory_allocated": 0,
    }
    plain = {name: registry._BACKENDS[name] for name in ("reference", "torch")}
    with (
        mock.patch.multiple(torch.cuda, **{name: mock.Mock(return_value=each) for name, each in answers.items()}),
        mock.patch.object(torch.cuda, "_lazy_init"),
        mock.patch.object(torch, "Generator", Generator),
        mock.patch.object(registry, "_BACKENDS", plain),
        _Mode() as mode,
    ):
        yield mode
