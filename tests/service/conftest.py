"""Each test that takes a server runs on a data directory, and again on Postgres and a bucket."""

import contextlib
import uuid

import pytest

from support.checkpoints import EXAMPLE
from support.service.processes import Server


@pytest.fixture(scope="session", params=["embedded", "fleet"])
def setup(request):
    return request.getfixturevalue("backing") if request.param == "fleet" else None


@pytest.fixture(scope="session")
def new_server(setup, tmp_path_factory):
    return lambda **options: Server(tmp_path_factory.mktemp("server"), setup, **options)


@pytest.fixture(scope="session")
def server(new_server):
    """Shared by the tests, which keep apart by their `owner`. It runs one job at a time."""
    server = new_server(BLOCKPORT_CONCURRENT_JOBS="1", BLOCKPORT_PART_SIZE="500KB")
    with contextlib.closing(server.start()):
        yield server


@pytest.fixture(scope="session")
def guarded(new_server):
    """A shared server that asks for tokens. Its `http` has one with every right."""
    server = new_server(BLOCKPORT_PART_SIZE="500KB", BLOCKPORT_QUOTAS="Cramped=1000", BLOCKPORT_RETRY_SECONDS="0.2")
    _, secret = server.token("admin")
    with contextlib.closing(server.start()):
        server.http.headers["Authorization"] = f"Bearer {secret}"
        yield server


@pytest.fixture
def closing():
    """Takes a process that is to be gone after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda process: stack.enter_context(contextlib.closing(process))


@pytest.fixture
def start_server(setup, closing, tmp_path):
    """Starts a server that the test may stop or kill."""
    return lambda **options: closing(Server(tmp_path, setup, **options)).start()


@pytest.fixture
def owner():
    return f"team-{uuid.uuid4().hex[:8]}"


@pytest.fixture
def example_files():
    return [(path.name, path.read_bytes()) for path in sorted(EXAMPLE.iterdir())]


@pytest.fixture
def refusal():
    """Checks that a response is a problem document, and returns its detail."""

    def check(response, status, code):
        assert response.status_code == status, response.text
        assert response.headers["content-type"] == "application/problem+json"
        problem = response.json()
        assert (problem["status"], problem["type"]) == (status, f"urn:blockport:{code}")
        assert "scratch" not in problem["detail"]
        return problem["detail"]

    return check
