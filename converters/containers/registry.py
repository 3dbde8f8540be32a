"""Readers open weights through `read_container`, which picks the first container that recognises them."""

from blockport.converters.containers.base import Container, Contents
from blockport.converters.containers.safetensors import Safetensors
from blockport.converters.io.files import COPY_AGAIN
from blockport.converters.io.source import Source
from blockport.errors import CheckpointError


class TorchFile:
    """This reads what `torch.save` wrote. Like the next container, it imports its code on first use."""

    name = "a PyTorch file"

    def detect(self, source: Source) -> bool:
        named = source.name.endswith((".bin", ".pt", ".pth"))
        return source.is_file() and (named or source.file().read(0, 2) in (b"PK", b"\x80\x02"))

    def read(self, source: Source) -> Contents:
        from blockport.converters.containers.pytorch.saved import read_state_dict

        return read_state_dict(source)


class TorchDistributed:
    """This reads every tensor of a folder that torch.distributed.checkpoint wrote."""

    name = "a torch.distributed.checkpoint folder"

    def detect(self, source: Source) -> bool:
        return (source / ".metadata").is_file()

    def read(self, source: Source) -> Contents:
        from blockport.converters.containers.pytorch.distributed import DistributedSave

        save = DistributedSave(source)
        return Contents(save.tensors(save.tensor_names))


CONTAINERS: list[Container] = [Safetensors(), TorchFile(), TorchDistributed()]


def read_container(source: Source) -> Contents:
    for container in CONTAINERS:
        if container.detect(source):
            return container.read(source)
    file, known = source.file(), " or ".join(container.name for container in CONTAINERS)
    raise CheckpointError(f"{file}: expected {known}, found something else. {COPY_AGAIN}")
