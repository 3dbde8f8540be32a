import pytest

import blockport.transformers  # noqa: F401
from support.hybrids import write_hybrid


@pytest.fixture(scope="package")
def hybrid(tmp_path_factory):
    return write_hybrid(tmp_path_factory.mktemp("hybrid") / "model")


@pytest.fixture(scope="package", params=["tied", "untied"])
def small(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("small") / "model"
    return write_hybrid(folder, tied=request.param == "tied", names=("attention", "mamba_2"))
