import tarfile

import pytest

from support.megatron import OWN


@pytest.fixture(scope="session")
def options(tmp_path_factory):
    """The folder of the checkpoints that Megatron-LM wrote with further options and parallelism."""
    folder = tmp_path_factory.mktemp("megatron")
    with tarfile.open(OWN / "options.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder
