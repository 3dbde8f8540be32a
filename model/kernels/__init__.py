"""A back end implements the model's heavy operations. `reference` defines them, and the others are faster."""

from blockport.model.kernels.backend import Backend, Declined
from blockport.model.kernels.registry import (
    available_backends,
    backend_names,
    check_backend_name,
    get_backend,
    register_backend,
)

__all__ = [
    "Backend",
    "Declined",
    "available_backends",
    "backend_names",
    "check_backend_name",
    "get_backend",
    "register_backend",
]
