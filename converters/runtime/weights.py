"""This module turns lazy tensors into torch tensors and modules, and torch tensors into lazy ones."""

import warnings
from collections.abc import Collection, Iterator, Mapping

import torch
from torch import Tensor, nn

from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.core.options import dtype_name
from blockport.converters.tensors import algebra
from blockport.converters.tensors.dtypes import WEIGHT_TYPES
from blockport.converters.tensors.evaluate import Evaluator
from blockport.converters.tensors.lazy import LazyTensor, matrix_shape
from blockport.converters.tensors.nodes import Held
from blockport.errors import UsageError
from blockport.model.float32 import float32_tensors
from blockport.model.language_model import LanguageModel

_STRIP_VALUES = 1 << 20


def find_device(name: object) -> torch.device:
    """Parse a device's name. A device that is not there is an error, and never falls back to the CPU."""
    try:
        device = name if isinstance(name, torch.device) else torch.device(str(name))
    except RuntimeError:
        raise UsageError(f"Unknown device {name!r}. Use cpu, cuda or cuda:N.") from None
    if device.type not in ("cpu", "cuda"):
        raise UsageError(f"Device {device} is not supported. Use cpu, cuda or cuda:N.")
    with warnings.catch_warnings(action="ignore"):
        if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
            raise UsageError(
                f"Device {device} was asked for, but torch {torch.__version__} sees {count} CUDA devices. "
                "Use cpu, or a device that it sees."
            )
        try:
            # torch counts a GPU whose driver is too old, or that its kernels were not built for. Only using it tells.
            torch.ones(1, device=device).item()
        except (RuntimeError, AssertionError) as error:
            raise UsageError(
                f"Device {device} is there, but torch {torch.__version__} cannot use it: "
                f"{' '.join(str(error).split()).rstrip('.'):.300}. "
                "Use cpu, or install a driver and a build of torch that suit each other and the GPU."
            ) from None
    return device


def to_torch(tensor: LazyTensor) -> Tensor:
    """Read the whole tensor in its stored dtype."""
    with Evaluator() as evaluator:
        bits = evaluator.bits(tensor)
    return torch.from_numpy(bits.view(f"i{bits.itemsize}")).view(getattr(torch, tensor.dtype.name))


def read_rows(tensor: LazyTensor, start: int, count: int) -> Tensor:
    """Read some rows of the tensor, viewed as a matrix whose columns are its last axis."""
    return to_torch(LazyTensor((count, tensor.node.columns), algebra.cut(tensor.node, 0, start, count)))


def row_ranges(tensor: LazyTensor, values: int) -> Iterator[tuple[int, int]]:
    """Yield the start and the length of each range of rows that holds about this many values."""
    rows, height = tensor.node.rows, max(values // tensor.node.columns, 1)
    return ((start, min(height, rows - start)) for start in range(0, rows, height))


def read_as(tensor: LazyTensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Read a tensor onto a device. A large one is cast a few rows at a time, so that it is never held twice."""
    if tensor.size <= _STRIP_VALUES or (device.type == "cpu" and dtype_name(dtype) == tensor.dtype.name):
        return to_torch(tensor).to(device, dtype)
    matrix = torch.empty(tensor.node.rows, tensor.node.columns, device=device, dtype=dtype)
    for start, count in row_ranges(tensor, _STRIP_VALUES):
        matrix[start : start + count] = read_rows(tensor, start, count)
    return matrix.view(tensor.shape)


def from_torch(name: str, tensor: Tensor) -> LazyTensor:
    """Wrap a torch tensor, whose rows leave their device only as they are written."""
    dtype = WEIGHT_TYPES.get(dtype_name(tensor.dtype))
    if dtype is None or tensor.is_meta:
        raise UsageError(
            f"{name} must hold values in one of {', '.join(WEIGHT_TYPES)}, found {tensor.dtype} on {tensor.device}. "
            "Load the model's weights, and cast them to one of those types."
        )
    rows, columns = matrix_shape(tuple(tensor.shape))
    matrix = tensor.detach().reshape(rows, columns)

    def fetch(start: int, count: int) -> memoryview:
        return matrix[start : start + count].cpu().contiguous().view(-1).view(torch.uint8).numpy().data

    return LazyTensor(tuple(tensor.shape), Held(rows, columns, dtype, fetch))


def assign(
    module: nn.Module,
    tensors: Mapping[str, LazyTensor],
    device: torch.device,
    dtype: torch.dtype,
    wide: Collection[str] = (),
) -> None:
    """Give a module that was built on the meta device its tensors. Those named in `wide` get at least float32."""
    types = dict.fromkeys(wide, torch.promote_types(dtype, torch.float32))
    state = {name: read_as(tensors[name], device, types.get(name, dtype)) for name, _ in module.named_parameters()}
    module.load_state_dict(state, assign=True)
    module.eval()


def load_model(checkpoint: Checkpoint, device: object, dtype: object, backend: str | None) -> LanguageModel:
    dtype = torch.float32 if dtype is None else dtype
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point or dtype.itemsize < 2:
        raise UsageError(
            f"dtype must be a floating-point torch.dtype, found {dtype!r}. Pass one such as torch.bfloat16."
        )
    place = find_device(device)
    with torch.device("meta"):
        model = checkpoint.config.get_layer(backend)
    assign(model, checkpoint.tensors, place, dtype, float32_tensors(checkpoint.tensors, checkpoint.carried))
    return model
