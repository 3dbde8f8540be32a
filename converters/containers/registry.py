"""Readers open weights through `read_container`, which picks the first container that recognises them."""

from blockport.converters.containers.base import Container, Contents
from blockport.converters.containers.safetensors import Safetensors
from blockport.converters.io.files import COPY_AGAIN
from blockport.converters.io.source import Source
from blockport.errors import CheckpointError, require_torch


class TorchFile:
    """This reads what `torch.save` wrote. Its code is in a module of its own, because torch is optional."""

    name = "a PyTorch file"

    def detect(self, source: Source) -> bool:
        named = source.name.endswith((".bin", ".pt", ".pth"))
        return source.is_file() and (named or source.file().read(0, 2) in (b"PK", b"\x80\x02"))

    def read(self, source: Source) -> Contents:
        require_torch(f"Reading {source}")
        from blockport.converters.containers.torch_files import read_torch_file

        return Contents(read_torch_file(source))


CONTAINERS: list[Container] = [Safetensors(), TorchFile()]


def read_container(source: Source) -> Contents:
    for container in CONTAINERS:
        if container.detect(source):
            return container.read(source)
    file, known = source.file(), " or ".join(container.name for container in CONTAINERS)
    raise CheckpointError(f"{file}: expected {known}, found something else. {COPY_AGAIN}")
