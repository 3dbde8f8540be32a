from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from blockport.errors import MissingDependencyError, UsageError
from blockport.model.kernels import chunked, fused, loaders, reference, selective
from blockport.model.kernels.backend import Backend, Declined

REFERENCE = Backend(
    "reference",
    causal_conv=reference.causal_conv,
    selective_scan=reference.selective_scan,
    ssd_scan=reference.ssd_scan,
    delta_rule=reference.delta_rule,
    attention=reference.attention,
    experts=reference.experts,
)
TORCH = Backend(
    "torch",
    causal_conv=fused.causal_conv,
    selective_scan=selective.selective_scan,
    ssd_scan=chunked.ssd_scan,
    delta_rule=chunked.delta_rule,
    attention=fused.attention,
    experts=fused.experts,
)


@dataclass
class _Entry:
    load: Callable[[torch.device], Backend]
    preferred_on: tuple[str, ...] = ()
    loaded: dict[torch.device, Backend | Exception] = field(default_factory=dict)

    def get(self, device: torch.device) -> Backend | Exception:
        """Return the back end, or the reason why it cannot run on this device."""
        if device == torch.device("cuda"):  # Tensors name it by its number, and both names must share one `declined`.
            started = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
            device = torch.device("cuda", torch.cuda.current_device() if started else 0)
        if device not in self.loaded:
            try:
                self.loaded[device] = self.load(device)
            except (Declined, ImportError) as reason:
                # The error is copied, since the original's traceback would keep the caller's tensors alive.
                self.loaded[device] = type(reason)(str(reason))
        return self.loaded[device]


def _load_mamba_ssm(device: torch.device) -> Backend:
    fallback = _BACKENDS["triton"].get(device)
    return loaders.load_mamba_ssm(device, fallback if isinstance(fallback, Backend) else TORCH)


_BACKENDS: dict[str, _Entry] = {
    "reference": _Entry(lambda _: REFERENCE),
    "torch": _Entry(lambda _: TORCH),
    "triton": _Entry(lambda device: loaders.load_triton(device, TORCH), ("cuda",)),
    "mamba_ssm": _Entry(_load_mamba_ssm, ("cuda",)),
}


def register_backend(name: str, load: Callable[[torch.device], Backend], preferred_on: tuple[str, ...] = ()) -> None:
    """Add a back end. `load` raises `Declined` or `ImportError` for a device on which it cannot run.

    The automatic choice is the last one registered that is preferred on the device's type and loads, else `torch`.
    """
    _BACKENDS[name] = _Entry(load, preferred_on)


def backend_names() -> list[str]:
    return list(_BACKENDS)


def available_backends(device: torch.device | str) -> list[str]:
    """List the back ends that can run on a device, starting with `reference`."""
    return [name for name, entry in _BACKENDS.items() if isinstance(entry.get(torch.device(device)), Backend)]


def check_backend_name(name: str | None) -> None:
    if name is not None and name not in _BACKENDS:
        raise UsageError(f"Unknown backend {name!r}; use one of {', '.join(_BACKENDS)}.")


def get_backend(name: str | None, device: torch.device | str) -> Backend:
    check_backend_name(name)
    device = torch.device(device)
    if name is None:
        preferred = (entry.get(device) for entry in reversed(_BACKENDS.values()) if device.type in entry.preferred_on)
        return next((backend for backend in preferred if isinstance(backend, Backend)), TORCH)
    backend = _BACKENDS[name].get(device)
    if isinstance(backend, Exception):
        kind = MissingDependencyError if isinstance(backend, ImportError) else UsageError
        raise kind(f"The backend {name!r} cannot run on {device}: {backend}")
    return backend
