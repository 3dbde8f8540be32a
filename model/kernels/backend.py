"""A back end is a table of kernels. Their arguments and results are described in `reference`."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

WithState = tuple[Tensor, Tensor]


class Declined(Exception):
    """A kernel raises this, before it changes anything, to pass a call outside its limits to the next back end."""


@dataclass(frozen=True)
class Backend:
    name: str
    causal_conv: Callable[[Tensor, Tensor, Tensor | None, str, Tensor | None], WithState]
    selective_scan: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None], WithState]
    ssd_scan: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor | None], WithState]
    delta_rule: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None], WithState]
    attention: Callable[[Tensor, Tensor, Tensor, float, int | None, Tensor | None, float], Tensor]
    experts: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, str, bool], Tensor]
    declined: set[tuple[str, str]] = field(default_factory=set, compare=False)
    """This lists each kernel that has fallen back so far, with its reason."""

    def override(self, name: str, **kernels: Callable[..., Any]) -> "Backend":
        """Make a back end that tries these kernels first, and uses this one for the others and for declined calls."""
        declined: set[tuple[str, str]] = set()

        def with_fallback(kernel: str) -> Any:
            first, second = kernels[kernel], getattr(self, kernel)

            def run(*arguments: Any) -> Any:
                try:
                    return first(*arguments)
                except Declined as reason:
                    declined.add((kernel, str(reason)))
                return second(*arguments)

            return run

        return replace(self, name=name, declined=declined, **{kernel: with_fallback(kernel) for kernel in kernels})
