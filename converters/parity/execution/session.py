"""This module holds what all checks of one run share: the device, its precision and memory, and the progress."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch

from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.core.options import Progress
from blockport.converters.core.report import Check
from blockport.converters.io.memory import available_memory
from blockport.converters.parity.execution.memory import more_memory, what_does_not_fit
from blockport.converters.parity.execution.parts import Sublayer, every_sublayer
from blockport.model.kernels import Backend, get_backend


@dataclass
class Session:
    device: torch.device
    progress: Progress
    total: int = 1
    done: int = 0

    @property
    def backend(self) -> Backend:
        return get_backend(None, self.device)

    def advance(self) -> None:
        """Report that one sublayer is done. The total is an estimate, so the last step is kept for the end."""
        self.done = min(self.done + 1, self.total - 1)
        self.progress("verifying", self.done, self.total)

    def run(self, check: Callable[[], Check], *checkpoints: Checkpoint, copies: int = 1) -> Check:
        """Run a check, or skip it if this many copies of the largest sublayer do not fit."""
        sublayers = [each for checkpoint in checkpoints for each in every_sublayer(checkpoint)]
        return self.run_sublayers(check, sublayers, copies=copies)

    def run_sublayers(self, check: Callable[[], Check], sublayers: list[Sublayer], *, copies: int = 1) -> Check:
        """Do the same for a check that loads only these sublayers."""
        if obstacle := what_does_not_fit(sublayers, self.device, free_memory(self.device), copies=copies):
            return Check(status="skipped", detail=obstacle)
        self.backend.declined.clear()
        try:
            with full_precision(), torch.no_grad(), torch.autocast(self.device.type, enabled=False):
                result = check()
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            return Check(status="skipped", detail=f"It ran out of memory on {self.device}. {more_memory()}")
        return result.model_copy(update={"fallbacks": sorted({*result.fallbacks, *fallbacks(self.backend)})})


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def fallbacks(backend: Backend) -> list[str]:
    return [f"{backend.name} passed on {kernel}: {reason}" for kernel, reason in sorted(backend.declined)]


def free_memory(device: torch.device) -> int:
    """Return the free memory in bytes. It is checked beforehand, because Linux kills a process that takes too much."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return available_memory()


@contextmanager
def full_precision() -> Iterator[None]:
    """Turn TF32 off: it keeps ten bits of a product, which is more noise than most faults make."""
    backends: Any = torch.backends
    with ExitStack() as undo:
        # Newer torch has a switch for each operator too. The older switches set them, so they are put back last.
        owners = (
            backends.cuda.matmul,
            *(getattr(backends.cudnn, name, None) for name in ("conv", "rnn")),
            getattr(backends.mkldnn, "matmul", None),
        )
        switches: list[Any] = [owner for owner in owners if hasattr(owner, "fp32_precision")]
        for owner in switches:
            undo.callback(setattr, owner, "fp32_precision", owner.fp32_precision)
        # Reading an older switch fails if the caller has used the newer ones.
        with suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        with suppress(RuntimeError):
            undo.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
        torch.set_float32_matmul_precision("highest")
        backends.cudnn.allow_tf32 = False
        for owner in switches:
            owner.fp32_precision = "ieee"
        yield
