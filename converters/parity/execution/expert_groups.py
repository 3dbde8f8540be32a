"""This module runs a mixture of experts whose weights stay in their files, a few experts at a time."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from blockport.converters.parity.execution.memory import expert_stacks, experts_on_disk
from blockport.converters.parity.execution.parts import Sublayer
from blockport.converters.runtime.weights import read_as
from blockport.converters.tensors.lazy import LazyTensor, concatenate
from blockport.model.context import Context
from blockport.model.kernels.functions import upcast


def leave_experts_on_disk(block: nn.Module, sublayer: Sublayer, dtype: torch.dtype) -> None:
    """Take the experts out of each large mixture of a block that has no weights yet. It then reads them as it runs."""
    for path, count in experts_on_disk(sublayer).items():
        names = expert_stacks(path)
        for name in names:
            block.get_submodule(name.removesuffix(".weight")).register_parameter("weight", None)
        stacks = [sublayer.tensors[name] for name in names]
        block.get_submodule(path).register_forward_pre_hook(_Groups(stacks, count, dtype))


class _Groups:
    """This hook gives a mixture an `experts` kernel that calls the back end's own for one group after another."""

    def __init__(self, stacks: list[LazyTensor], count: int, dtype: torch.dtype) -> None:
        self._stacks, self._count, self._dtype = stacks, count, dtype

    def __call__(self, _module: nn.Module, arguments: tuple[Tensor, Context]) -> tuple[Tensor, Context]:
        hidden, context = arguments

        def experts(
            x: Tensor, chosen: Tensor, weights: Tensor, _first: Tensor, _second: Tensor, activation: str, gated: bool
        ) -> Tensor:
            y = torch.zeros_like(upcast(x))
            for group in torch.unique(chosen).split(self._count):
                tokens, slots = torch.where(torch.isin(chosen, group))
                places = torch.searchsorted(group, chosen[tokens, slots])[:, None]
                first, second = (self._read(stack, group.tolist(), x.device) for stack in self._stacks)
                shares = weights[tokens, slots, None]
                output = context.kernels.experts(x[tokens], places, shares, first, second, activation, gated)
                y.index_add_(0, tokens, output.to(y.dtype))
                del first, second
            return y.to(x.dtype)

        return hidden, replace(context, kernels=replace(context.kernels, experts=experts))

    def _read(self, stack: LazyTensor, experts: list[int], device: torch.device) -> Tensor:
        return read_as(concatenate([stack.rows(expert, 1) for expert in experts]), device, self._dtype)
