"""Nothing that interface.txt lists may go or change, and nothing public may be missing from it."""

import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def current():
    """The listing runs in a process of its own, where no other test has registered a mixer or a format."""
    result = subprocess.run([sys.executable, HERE / "listing.py"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return set(result.stdout.splitlines())


def test_the_interface_matches_the_stored_list(current):
    stored = set((HERE / "interface.txt").read_text().splitlines())
    problems = []
    if gone := sorted(stored - current):
        problems += ["These are gone or have changed, which breaks programs that use them. Restore them:", *gone]
    if new := sorted(current - stored):
        problems += [
            "These are new. A new required argument or request field breaks callers, so give it a default.",
            "To promise the others to users, run `python tests/interface/listing.py --add`:",
            *new,
        ]
    if problems:
        pytest.fail("\n".join(problems), pytrace=False)
