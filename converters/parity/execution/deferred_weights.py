"""This module keeps the weights of a transformers model on disk until their layer runs.

transformers renames, fuses and stacks tensors as it loads them. A `Deferred` tensor records those operations and
computes them later, so the library's own loader decides what each parameter is, and nothing is copied or written.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map_only

from blockport.converters.runtime.weights import read_as, read_rows, row_ranges, to_torch
from blockport.converters.tensors.lazy import LazyTensor

_ATEN = torch.ops.aten
_SHAPE_ONLY = (_ATEN.empty_like.default, _ATEN.rand_like.default, _ATEN.randn_like.default)
_CPU = torch.device("cpu")
_STRIP_VALUES = 1 << 20


class Deferred(Tensor):
    compute: Callable[[], Tensor]
    stored: LazyTensor | None
    """This is set while the tensor is an unchanged one of the checkpoint, so that single rows can be read."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, like: Tensor, compute: Callable[[], Tensor], stored: LazyTensor | None = None) -> "Deferred":
        self = Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=_CPU)
        assert isinstance(self, Deferred)
        self.compute, self.stored = compute, stored
        return self

    def __init__(self, *_: object) -> None:
        pass

    @classmethod
    def of(cls, tensor: LazyTensor) -> "Deferred":
        like = torch.empty(tensor.shape, dtype=torch.float32, device="meta")
        return cls(like, lambda: read_as(tensor, _CPU, torch.float32), tensor)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        call = (args, kwargs or {})
        tensors = [leaf for leaf in tree_flatten(call)[0] if isinstance(leaf, Tensor)]
        stored = [each.stored if isinstance(each, Deferred) else None for each in tensors]
        if func in (_ATEN.detach.default, _ATEN.alias.default):
            return cls(args[0], args[0].compute, args[0].stored)
        if func in _SHAPE_ONLY:  # Some models draw initial values in place, even for weights that were loaded.
            return func(torch.empty(args[0].shape, dtype=args[0].dtype), **call[1])
        if func is _ATEN.embedding.default and stored[0] is not None:
            rows = to_torch(stored[0].take(args[1].flatten().tolist()))
            return rows.to(args[1].device, torch.float32).view(*args[1].shape, -1)
        if func is _ATEN.equal.default and stored[0] is not None and stored[1] is not None:
            return _equal(stored[0], stored[1])

        def run() -> Any:
            arguments, keywords = tree_map_only(Deferred, lambda each: each.compute(), call)
            return func(*arguments, **keywords)

        if func._schema.is_mutable:
            raise NotImplementedError(f"{func} would change a weight that is kept on disk")
        if not all(isinstance(each, Deferred) for each in tensors) or torch.Tag.data_dependent_output in func.tags:
            return run()
        arguments, keywords = tree_map_only(
            Deferred, lambda each: torch.empty(each.shape, dtype=each.dtype, device="meta"), call
        )
        outline = func(*arguments, **({**keywords, "device": "meta"} if "device" in keywords else keywords))
        if isinstance(outline, Tensor):
            return cls(outline, lambda: run().contiguous())
        return [cls(like, _pick(run, index)) for index, like in enumerate(outline)]


def _pick(run: Callable[[], Any], index: int) -> Callable[[], Tensor]:
    return lambda: run()[index].clone(memory_format=torch.contiguous_format)


def _equal(first: LazyTensor, second: LazyTensor) -> bool:
    strips = ((read_rows(first, *rows), read_rows(second, *rows)) for rows in row_ranges(first, _STRIP_VALUES))
    return first.shape == second.shape and all(torch.equal(a.float(), b.float()) for a, b in strips)


def rows_of(weight: Tensor, start: int, count: int) -> Tensor:
    if isinstance(weight, Deferred):
        return (
            weight.compute()[start : start + count] if weight.stored is None else read_rows(weight.stored, start, count)
        ).float()
    return weight[start : start + count]


def materialize(modules: list[nn.Module], device: torch.device) -> Callable[[], None]:
    """Put these modules' own tensors on the device. The function that is returned drops them again."""
    tables: list[dict[str, Any]] = [table for module in modules for table in (module._parameters, module._buffers)]
    originals = [(table, name, value) for table in tables for name, value in table.items() if value is not None]
    for table, name, value in originals:
        table[name] = (value.compute() if isinstance(value, Deferred) else value.detach()).to(device)

    def drop() -> None:
        for table, name, value in originals:
            table[name] = value

    return drop
