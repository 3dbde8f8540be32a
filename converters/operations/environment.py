"""This module collects the versions that a report names."""

import platform
import sys

import blockport
from blockport.converters.core.report import Environment

_LIBRARIES = ("numpy", "torch", "transformers", "triton", "mamba_ssm", "causal_conv1d")


def describe_environment(device: str | None) -> Environment:
    """Describe this process. `device` is where a model ran, or None if none did."""
    versions = {"blockport": blockport.__version__, "python": platform.python_version()}
    if device is None:
        return Environment(versions=versions)
    loaded = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    versions |= {name: str(version) for name, version in loaded.items() if version}
    if device.startswith("cuda"):
        torch = sys.modules["torch"]
        versions |= {"cuda": str(torch.version.cuda), "gpu": torch.cuda.get_device_name(device)}
    return Environment(device=device, dtype="float32", versions=versions)
