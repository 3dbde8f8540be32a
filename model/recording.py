from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn

from blockport.model.context import Context


class Probe(nn.Identity):
    """Passing a value through this identity lets `record_activations` record it by name."""


@contextmanager
def record_activations(module: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Collect the output of every module below this one by its path, in the order in which they finish.

    The module's own output is under "". A later pass replaces the values of an earlier one.
    """
    activations: dict[str, Tensor] = {}
    paths: dict[nn.Module, list[str]] = defaultdict(list)
    for path, child in module.named_modules(remove_duplicate=False):
        paths[child].append(path)
    running = ""

    def enter(child: nn.Module, arguments: tuple[object, ...]) -> None:
        """Find which use of a shared block is running. Its path in the context starts at the model, not `module`."""
        nonlocal running
        for use in (f".{each.use}" for each in arguments if isinstance(each, Context)):
            matches = (path for path in paths[child] if use.endswith(f".{path}") or f".{path}".endswith(use))
            running = next(matches, running)

    def record(child: nn.Module, _: object, output: object) -> None:
        if isinstance(output, Tensor):
            path = next((each for each in paths[child] if f"{each}.".startswith(f"{running}.")), paths[child][0])
            activations[path] = output.detach()

    with ExitStack() as hooks:
        for child in paths:
            hooks.enter_context(child.register_forward_pre_hook(enter))
            hooks.enter_context(child.register_forward_hook(record))
        yield activations
